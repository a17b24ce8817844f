"""Reads a job's output through a short-lived pod, since this machine may have no way to the volume or the bucket."""

import contextlib
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ddpjob_operator.client import reader_pod, reader_script
from ddpjob_operator.client.connection import Connection
from ddpjob_operator.client.inside.visiting import members_of
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.outputs import File, Output
from ddpjob_operator.client.reader_script import DATA, END, FAILURE
from ddpjob_operator.errors import Error, InvalidJob, Refused
from ddpjob_operator.spec.job import TRAINER
from ddpjob_operator.spec.kubernetes import Object

_LOOK_SECONDS = 0.25
# A pod that has no node or no volume after this long will hardly get one. An image may take longer.
_PLACE_SECONDS, _START_SECONDS = 150, 900
_ON_ITS_WAY = (None, "ContainerCreating", "PodInitializing")
# The kubelet of a busy node reports these, and then tries again.
_PASSING = re.compile("timed out|deadline exceeded")
# A command travels in a URL, whose length a proxy may limit. The input is unbuffered, since the script selects on it.
_SCRIPT_FROM_INPUT = [
    *("python3", "-I", "-c"),
    "import json, sys; __name__ = 'reader'; STREAMS = sys.stdin.buffer.raw, sys.stdout.buffer; "
    "exec(json.loads(STREAMS[0].readline()))",
]


def open_output(connect: Callable[[], Connection], job: Job) -> Output:
    """The pod is deleted when the result is closed."""
    if not job.is_kept:
        raise Error(
            f"the job {job.name} has no volume and no bucket, so its output ends with its pods. Submit it with "
            "--claim, or with a URI as --output-path"
        )
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(contextlib.closing(connect()))
        pods, wanted = f"{connection.core}/pods", reader_pod.render(connection, job)
        path = f"{pods}/{wanted['metadata']['name']}"
        _delete_ended_readers(connection)
        undo.callback(_delete, connection, path)  # first, since an interrupt may come before the answer
        try:
            connection.request("POST", pods, wanted)
        except (Refused, InvalidJob) as error:
            raise Error(f"cannot start a pod that reads the output of {job.name}: {error}") from None
        _wait_until_running(connection, path, job)
        stream = undo.enter_context(connection.execute(path, TRAINER, reader_pod.serving_command(job)))
        return Output(job.output_text, Remote(io.BufferedReader(stream), stream), undo.pop_all().close)


def open_beside_rank_0(connection: Connection, job: Job) -> Output:
    """In the running pod of a job's first node, which takes no time to start and needs no volume.

    With a bucket, that pod has only its own files.
    """
    pod = members_of(job)[0].pod
    stream = connection.execute(f"{connection.core}/pods/{pod}", TRAINER, _SCRIPT_FROM_INPUT)
    script = f"{Path(reader_script.__file__).read_text()}\nserve({reader_pod.folder_in_pods(job)!r}, *STREAMS)"
    stream.write(f"{json.dumps(script)}\n".encode())
    return Output(f"the pod {pod}", Remote(io.BufferedReader(stream), stream), stream.close)


class Remote:
    """The client's side of `reader_script.serve`."""

    def __init__(self, answers: IO[bytes], requests: IO[bytes] | io.RawIOBase) -> None:
        self._answers, self._requests = answers, requests
        self._is_answering = False

    def files(self, folder: str) -> dict[str, File]:
        return {name: File(*file) for name, file in json.loads(b"".join(self._ask("files", folder))).items()}

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        return self._ask("chunks", name, start)

    def changed(self, name: str) -> int:
        return int(b"".join(self._ask("changed", name)))

    def _ask(self, method: str, *arguments: object) -> Iterator[bytes]:
        while self._is_answering:  # the last caller has stopped in the middle of a file
            self._frame()
        self._requests.write(f"{json.dumps([method, *arguments])}\n".encode())
        self._requests.flush()
        while (frame := self._frame())[0] == DATA:
            yield frame[1]
        if frame[0] == FAILURE:
            raise OSError(*json.loads(frame[1]))

    def _frame(self) -> tuple[str, bytes]:
        kind, _, size = self._answers.readline(100).decode(errors="replace").strip().partition(" ")
        if kind in (DATA, END, FAILURE) and size.isdecimal():
            self._is_answering = kind == DATA
            if len(content := self._answers.read(int(size))) == int(size):
                return kind, content
        raise Error("the pod that reads the output has broken off. Try again: what has arrived is kept")


def _wait_until_running(connection: Connection, path: str, job: Job) -> None:
    started = time.monotonic()
    while (status := (pod := connection.request("GET", path))["status"])["phase"] == "Pending":
        waiting = [each["state"].get("waiting", {}) for each in status.get("containerStatuses", [])]
        problem = next(filter(_is_lasting, waiting), None)
        if problem is None and time.monotonic() > started + _PLACE_SECONDS:
            problem = _last_warning(connection, pod)
        if problem is None and time.monotonic() > started + _START_SECONDS:
            problem = {"reason": "Timeout", "message": f"it is still pending after {_START_SECONDS} s"}
        if problem is not None:
            raise _no_start(job, problem)
        time.sleep(_LOOK_SECONDS)
    if status["phase"] != "Running":
        ends = (each["state"].get("terminated") for each in status.get("containerStatuses", []))
        raise _no_start(job, next(filter(None, ends), status))


def _is_lasting(waiting: Object) -> bool:
    return waiting.get("reason") not in _ON_ITS_WAY and not _PASSING.search(waiting.get("message", ""))


def _last_warning(connection: Connection, pod: Object) -> Object | None:
    selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
    events = connection.items(f"{connection.core}/events", fieldSelector=selector)
    return max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)


def _no_start(job: Job, problem: Object) -> Error:
    cause = " ".join(f"{problem.get('reason', 'it has ended')}: {problem.get('message', '')}".split()).rstrip(":.")
    other_way = f", or name {uri} with its keys in this shell" if (uri := job.spec.checkpoint.output_uri) else ""
    return Error(f"the pod that reads the output of {job.name} does not start. {cause}. Mend that{other_way}")


def _delete_ended_readers(connection: Connection) -> None:
    """Those of clients that were killed."""
    with contextlib.suppress(Refused):
        for pod in connection.items(f"{connection.core}/pods", labelSelector=reader_pod.LABEL):
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                _delete(connection, f"{connection.core}/pods/{pod['metadata']['name']}")


def _delete(connection: Connection, path: str) -> None:
    with contextlib.suppress(Error):  # the pod then ends by itself
        connection.request("DELETE", path, {"gracePeriodSeconds": 0})
