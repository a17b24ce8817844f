"""The report's entry point: reads status.json and metrics.jsonl from an output folder, and writes report.html.

If one of the two is missing or damaged, the report does without it and says so.
"""

import json
from pathlib import Path

from pydantic import BaseModel

from ddpjob.files import STATUS_FILE, replace_file
from ddpjob.wire.protocol import MAX_REPORTED_NAMES
from ddpjob_operator.errors import Error
from ddpjob_operator.report.curves import Curve, read_history
from ddpjob_operator.report.page import render
from ddpjob_operator.spec.status import JobStatus

STATUS, METRICS, PAGE = STATUS_FILE, "metrics.jsonl", "report.html"


class Metadata(BaseModel):
    name: str = ""


class StoredJob(BaseModel):
    metadata: Metadata = Metadata()
    status: JobStatus = JobStatus()


def write_report(folder: Path, page: Path | None = None) -> tuple[Path, list[str]]:
    """Returns the page, by default in the folder, and a line for each thing that it had to do without."""
    notes: list[str] = []
    try:
        present = {path.name for path in folder.iterdir()} & {STATUS, METRICS}
    except (FileNotFoundError, NotADirectoryError):
        raise Error(f"{folder} is not a folder. Name a job's output folder") from None
    except OSError as error:
        raise _unreadable(folder, error) from None
    if not present:
        raise Error(f"{folder} has neither {STATUS} nor {METRICS}. Name one job's output folder")

    job = _read_job(folder / STATUS, notes)
    if job is None and METRICS not in present:
        raise Error(f"{folder / STATUS} is not a job's status. Replace it with: kubectl get ddpjob NAME -o json")
    curves = _read_curves(folder / METRICS, notes)
    name = (job and job.metadata.name) or folder.resolve().name
    page = page or folder / PAGE
    _write(page, render(name, job.status if job else None, curves, notes))
    return page, notes


def _read_job(path: Path, notes: list[str]) -> StoredJob | None:
    try:
        stored = json.loads(path.read_bytes())
        is_whole_object = isinstance(stored, dict) and ("status" in stored or stored.get("kind") == "DDPJob")
        job = StoredJob.model_validate(stored if is_whole_object else {"status": stored})
    except FileNotFoundError:
        notes.append(f"no {STATUS}, so no timeline and no goodput")
        return None
    except OSError as error:
        raise _unreadable(path, error) from None
    except (ValueError, RecursionError):
        notes.append(f"{STATUS} is not a job's status, so no timeline and no goodput")
        return None
    if not job.status.attempts:
        notes.append(f"{STATUS} lists no attempts, so no timeline")
    if job.status.goodput is None:
        notes.append(f"{STATUS} has no goodput, so no split of the time")
    return job


def _read_curves(path: Path, notes: list[str]) -> dict[str, Curve]:
    try:
        with path.open("rb") as file:
            history = read_history(file)
    except FileNotFoundError:
        notes.append(f"no {METRICS}, so no curves")
        return {}
    except OSError as error:
        raise _unreadable(path, error) from None
    if not history.curves:
        notes.append(f"{METRICS} has no values, so no curves")
    if history.damaged_lines:
        notes.append(f"damaged lines of {METRICS} were skipped: {history.damaged_lines:,}")
    if history.has_more_names:
        most = MAX_REPORTED_NAMES
        notes.append(f"{METRICS} has more than {most} names, and only the first {most} are drawn")
    return history.curves


def _unreadable(path: Path, error: OSError) -> Error:
    return Error(f"cannot read {path}: {error.strerror}. Run this as a user who may read it")


def _write(page: Path, html: str) -> None:
    try:
        replace_file(page, html)
    except OSError as error:
        raise Error(f"cannot write {page}: {error.strerror}. Name another file with -o") from None
