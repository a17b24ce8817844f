"""Carries out `checkpoint.fromStep`, which makes a job resume from an earlier checkpoint than the newest.

Before the job's first step, rank 0 sets the later checkpoints aside. It then leaves a file in the output folder, so
that a later attempt does not do the same again. The job's status could not record this: an attempt may write a
checkpoint and be lost before the operator has heard of any step.
"""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ddpjob.errors import Error
from ddpjob.session import mirrored
from ddpjob.storage import setting_aside
from ddpjob.storage.buckets.client import Bucket, Unreachable
from ddpjob.storage.buckets.patience import OUTAGE_SECONDS, patiently
from ddpjob.storage.syncing import sync
from ddpjob.trackers import metrics_file
from ddpjob.wire.settings import JobSettings

T = TypeVar("T")


def go_back_once(folder: Path, settings: JobSettings, log: logging.Logger) -> None:
    """On rank 0, with the folder of the script's first run. Raises Error."""
    step, uri = settings.from_step, mirrored.uri_of(folder, settings)
    note = folder / f"went-back-{settings.job_id}"
    if step is None or note.exists():
        return
    if uri is not None and _ask(uri, lambda bucket: bucket.find(note.name)):
        return
    if len(runs := _runs(settings)) > 1:
        raise Error(
            f"cannot go back to step {step}: the output folder holds several runs ({', '.join(sorted(runs)[:5])}), "
            "and each may build on the one before. Move the later checkpoints and the later runs' folders away "
            "yourself, and leave out --from-step. No checkpoint was changed."
        )

    def set_aside() -> list[str]:
        try:
            if uri is None:
                names = setting_aside.on_volume(folder / "checkpoints", step)
            else:
                names = setting_aside.in_bucket(Bucket(uri), folder / "checkpoints", step)
            _copy_metrics(folder, f"set-aside-{settings.job_id}-{metrics_file.NAME}")
            text = f"step {step}\n"
            if uri is not None:  # at once, and not when the agent gets to it
                Bucket(uri).put(note.name, text.encode())
            note.write_text(text)
        except Unreachable:
            raise
        except OSError as error:
            raise Error(
                f"cannot go back to step {step} in {uri or folder}: {error.strerror}. Mend that, and try again."
            ) from None
        sync(note)
        sync(folder)
        return names

    later = patiently(set_aside, uri or str(folder), OUTAGE_SECONDS)
    log.info("going back to step %d. Set aside: %s", step, ", ".join(later) or "nothing")


def refuse_if_only_watched(settings: JobSettings) -> None:
    """At an optimizer's first step outside the library. With checkpoints, the script may still call it later."""
    if settings.from_step is not None and not _runs(settings):
        raise Error(
            f"cannot go back to step {settings.from_step}: the script is only watched, so ddpjob has no checkpoint of "
            "it. Leave out --from-step, and have the script load the one of its own files that you want."
        )


def _runs(settings: JobSettings) -> set[str]:
    if settings.output_uri is not None:
        return _ask(settings.output_uri, setting_aside.runs_in_bucket)
    return setting_aside.runs_on_volume(Path(settings.output_dir)) if settings.output_dir else set()


def _ask(uri: str, question: Callable[[Bucket], T]) -> T:
    return patiently(lambda: question(Bucket(uri)), uri, OUTAGE_SECONDS)


def _copy_metrics(folder: Path, name: str) -> None:
    """The resume drops the later lines, which show why the job goes back."""
    if (folder / metrics_file.NAME).exists():
        shutil.copyfile(folder / metrics_file.NAME, folder / name)
        sync(folder / name)
