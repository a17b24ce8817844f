"""`FolderClient`: lists and steers local runs that other processes have started, by way of their output folders.

`ddpjob ui FOLDER` and commands such as `ddpjob stacks` use it. `LocalClient` knows only the jobs that it has started.
"""

import builtins
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ddpjob.files import STATUS_FILE
from ddpjob.uris import is_uri
from ddpjob.wire.protocol import python_program
from ddpjob_operator.client.access import JobAccess
from ddpjob_operator.client.inside import routes
from ddpjob_operator.client.inside.visiting import Stream
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.outputs import Output, output_at
from ddpjob_operator.errors import Error, JobNotFound
from ddpjob_operator.local import claims, presence
from ddpjob_operator.local.presence import RECORD_FILE, Order, RunRecord
from ddpjob_operator.spec.job import API_VERSION, KIND

_START_SECONDS, _END_SECONDS = 60, 120


class FolderClient(JobAccess):
    """A job's name is that of its output folder. That is `folder` itself, or lies directly in it."""

    _poll_seconds = 0.1

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()

    def get(self, name: str) -> Job:
        output, record = self.output_of(name), self.record(name)
        try:
            stored = json.loads((output / STATUS_FILE).read_bytes())
            job = Job.of(_as_object(stored, record, output))
        except FileNotFoundError:
            raise self._not_found(name) from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or "it is not a job's status"
            raise Error(f"cannot read {output / STATUS_FILE}: {cause}") from None
        status = job.status
        if not (status.is_final or status.phase == "Suspended" or self.is_live(name) or claims.is_claimed(output)):
            status.phase, status.reason, status.nodes = "Suspended", "RunGone", 0
            status.message = "its `ddpjob run` has ended without a word. It can carry on from its last checkpoint"
            status.current_attempt = status.breakpoints = None
        return dataclasses.replace(job, name=name, namespace=None)

    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]:
        try:
            outputs = [self.folder] if self._is_one_run else sorted(self.folder.iterdir())
        except OSError as error:
            raise Error(f"cannot read the folder {self.folder}: {error.strerror}") from None
        jobs = []
        for output in outputs:
            with contextlib.suppress(Error):
                jobs.append(self.get(output.name))
        return jobs

    def delete(self, name: str) -> None:
        """Ends the run, which saves first, and takes it off the list. Its files stay."""
        output, deadline = self.output_of(name), time.monotonic() + _END_SECONDS
        if not self._send(name, Order(end=True)) and claims.is_claimed(output):
            raise _out_of_reach(name)
        while self.is_live(name):
            if time.monotonic() > deadline:
                raise Error(f"the job {name} is still saving. Delete it again when it has stopped")
            time.sleep(self._poll_seconds)
        try:
            (output / claims.UNLISTED_FILE).touch()
        except OSError as error:
            raise Error(f"cannot write to {output}: {error.strerror}") from None

    def resume(self, name: str) -> Job:
        return super().resume(name) if self.is_live(name) else self.retry(name)

    def retry(self, name: str) -> Job:
        """Runs the job again on its output folder, in a process of its own with this one's environment."""
        old, record = self.get(name), self.record(name)
        if record is None:
            raise Error(f"{name} has no record of how it was started. Run its command again, with --output-dir")
        if Path(record.output) != self.output_of(name).resolve():
            raise Error(f"{name} was moved or copied from {record.output}. Run its command again, with --output-dir")
        if self.is_live(name):
            raise Error(f"the job {name} is {old.status.phase}, and its `ddpjob run` is still there")
        spec = {field: value for field, value in record.job["spec"].items() if field != "suspend"}
        if old.status.progress is not None:  # it has gone back already
            spec["checkpoint"] = {key: value for key, value in spec.get("checkpoint", {}).items() if key != "fromStep"}
        manifest = {**record.job, "metadata": {"name": record.job["metadata"]["name"]}, "spec": spec}
        output = old.status.output_path if is_uri(old.status.output_path) else record.output
        self._launch(output, record, manifest, lambda: self.is_live(name) and self.get(name).uid != old.uid)
        return self.get(name)

    def close(self) -> None:
        """Its jobs run on."""

    def output_of(self, name: str) -> Path:
        is_own = self._is_one_run and name == self.folder.name
        output = self.folder if is_own else self.folder / name
        is_inside = is_own or (name == output.name != ".." and name.isprintable())
        try:
            if is_inside and not (output / claims.UNLISTED_FILE).exists():
                return output
        except OSError as error:
            raise Error(f"cannot read {output}: {error.strerror}") from None
        raise self._not_found(name)

    def record(self, name: str) -> RunRecord | None:
        """None for a download, another user's run, or one of an earlier release."""
        with contextlib.suppress(OSError, ValueError), (self.output_of(name) / RECORD_FILE).open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():  # a retry runs what it names
                return RunRecord.model_validate(json.load(file))
        return None

    def is_live(self, name: str) -> bool:
        return self._live_sockets(name) is not None

    def sockets_of(self, name: str) -> Path:
        if (sockets := self._live_sockets(name)) is None:
            raise _out_of_reach(name)
        return sockets

    def _live_sockets(self, name: str) -> Path | None:
        if (record := self.record(name)) is None:
            return None
        return Path(record.sockets) if presence.is_live(Path(record.sockets), self.output_of(name)) else None

    @property
    def _is_one_run(self) -> bool:
        return (self.folder / STATUS_FILE).exists()

    def _change(self, name: str, fields: dict[str, Any]) -> Job:
        if not self._send(name, Order(change=fields)):
            raise _out_of_reach(name)
        return self.get(name)

    def _opener(self, job: Job) -> Callable[[], Output]:
        return functools.partial(output_at, self.output_of(job.name))

    def _visit(self, job: Job, pod: str) -> Stream:
        return routes.visit_here(self.sockets_of(job.name), pod)

    def _run_beside(self, job: Job, pod: str, rank: int, command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        return routes.run_here(self.sockets_of(job.name), pod, rank, command)

    def _send(self, name: str, order: Order) -> bool:
        sockets = self._live_sockets(name)
        return sockets is not None and presence.send(sockets, order)

    def _launch(
        self, output: str, record: RunRecord, manifest: dict[str, Any], has_started: Callable[[], bool]
    ) -> None:
        program = [record.python, "-c", python_program("ddpjob_operator.client.command")]
        try:
            process = subprocess.Popen(
                [*program, "run", "--output-dir", output, "-"],
                cwd=record.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot run {record.python} in {record.folder}: {error.strerror}") from None
        assert process.stdin is not None and process.stderr is not None
        # Once it has started nobody reads its console. Its output folder keeps the workers' lines.
        with process.stderr:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(manifest).encode())
            deadline = time.monotonic() + _START_SECONDS
            while not has_started() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(self._poll_seconds)
            if process.returncode:
                last_line = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise Error(last_line.removeprefix("ddpjob: error: "))

    def _not_found(self, name: str) -> JobNotFound:
        return JobNotFound(f"there is no run {name!r} in {self.folder}")


def _as_object(stored: dict[str, Any], record: RunRecord | None, output: Path) -> dict[str, Any]:
    """`stored` is a status, or a whole DDPJob as `ddpjob describe -o json` prints it."""
    if "status" in stored:
        return stored
    if record is not None:
        return {**record.job, "status": stored}
    changed = datetime.fromtimestamp(output.stat().st_mtime, timezone.utc).isoformat()
    metadata = {"name": output.name, "uid": "", "generation": 0, "creationTimestamp": stored.get("startTime", changed)}
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": metadata,
        "spec": {"script": "unknown"},
        "status": stored,
    }


def _out_of_reach(name: str) -> Error:
    return Error(f"no `ddpjob run` of yours on this machine holds {name}, so it cannot be steered from here")
