"""Reads the logs of a job's pods, and follows them through broken connections and replaced pods."""

import collections
import contextlib
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone

from ddpjob.wire.protocol import SPEAKER_EVERY_LINES
from ddpjob_operator.client.connection import Connection, patiently
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.log_lines import LogLine, Speakers
from ddpjob_operator.errors import Error, Refused, Unreachable
from ddpjob_operator.spec.job import INDEX_LABEL, JOB_LABEL, TRAINER
from ddpjob_operator.spec.kubernetes import Object

_LOOK_SECONDS = 1.0
# For the last words of a finished job's pods. One on a lost node never ends.
_END_SECONDS = 35
_FAILURES_IN_SILENCE = 5
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[-+]\d\d:\d\d)")
_SECOND = len("2000-01-01T00:00:00")


class PodLog:
    def __init__(self, connection: Connection, pod: Object) -> None:
        metadata = pod["metadata"]
        self.name: str = metadata["name"]
        self.is_unreadable = False
        self._connection = connection
        self._path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{self.name}/log"
        self._speakers = Speakers(self.name, int(metadata["labels"][INDEX_LABEL]))
        # A log can be asked for only from a whole second on. These are that second, and its lines that were read.
        self._second = b""
        self._seen: set[bytes] = set()

    def read(self, **query: str) -> Iterator[tuple[bytes, LogLine]]:
        """The lines that were not read before, each with its time."""
        known = self._seen.copy()
        if self._second:
            query["sinceTime"] = f"{self._second.decode()}Z"
        for raw in self._connection.lines(self._path, container=TRAINER, timestamps="true", **query):
            stamp, _, text = raw.partition(b" ")
            if (stamp := in_utc(stamp)) in known or not stamp:  # the kubelet's own complaints have no time
                continue
            if stamp[:_SECOND] > self._second:
                self._second, self._seen = stamp[:_SECOND], set()
            self._seen.add(stamp)
            if line := self._speakers.read(text):
                yield stamp, line

    def so_far(self, tail: int | None) -> list[tuple[bytes, LogLine]]:
        # Each line may have one before it that names its speaker, and the first one's may be further back.
        query = {} if tail is None else {"tailLines": str(2 * tail + SPEAKER_EVERY_LINES + 2)}
        try:
            return list(self.read(**query))
        except (Refused, Unreachable) as error:
            if isinstance(error, Refused) and error.status in (401, 403):
                raise
            self.is_unreadable = True
            return [(b"", self.complaint(error))]

    def complaint(self, error: Error) -> LogLine:
        return LogLine(f"ddpjob: cannot read this pod's log: {error}", self.name, self.name)


def in_utc(stamp: bytes) -> bytes:
    """A node stamps lines in its own time zone. Empty for what is no time."""
    if (parts := _STAMP.fullmatch(stamp)) is None:
        return b""
    second, fraction, zone = parts.groups(b"")
    if zone != b"Z":
        second = (
            f"{datetime.fromisoformat((second + zone).decode()).astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S}".encode()
        )
    return second + (fraction or b".").ljust(10, b"0")


def pods_of(connection: Connection, job: Job) -> list[Object]:
    listed = connection.items(f"{connection.core}/pods", labelSelector=f"{JOB_LABEL}={job.name}")
    return [pod for pod in listed if any(each["uid"] == job.uid for each in pod["metadata"].get("ownerReferences", []))]


def last_lines(connection: Connection, job: Job, count: int) -> Iterator[list[str]]:
    """Of each pod of a finished job in turn, once its container has ended and the log is whole."""
    deadline = time.monotonic() + _END_SECONDS
    for record in job.status.pods:
        path = f"{connection.core}/pods/{record.name}"
        try:
            while state_of(pod := connection.request("GET", path)) == "running" and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS / 4)
        except Refused as error:
            if error.status != 404:
                raise
            continue  # an elastic job has finished without it
        if state_of(pod) != "waiting":
            yield [line.text for _, line in PodLog(connection, pod).read(tailLines=str(count))]


class Following:
    def __init__(self, connection: Connection, logs: list[PodLog]) -> None:
        self._connection = connection
        self._logs = {log.name: log for log in logs}
        self._threads: dict[str, threading.Thread] = {}
        self._read_to_the_end: set[str] = set()
        self._lines: queue.Queue[LogLine] = queue.Queue(10_000)
        self._failures: collections.Counter[str] = collections.Counter()
        self._closed = False

    def lines(self, pods: Callable[[], list[Object]], is_over: Callable[[], bool]) -> Iterator[LogLine]:
        deadline = float("inf")
        while True:
            if deadline == float("inf") and is_over():
                deadline = time.monotonic() + _END_SECONDS
            states = [(pod, state_of(pod)) for pod in patiently(pods)]
            unread = [(pod, state) for pod, state in states if pod["metadata"]["name"] not in self._read_to_the_end]
            for pod, state in unread:
                if state != "waiting":
                    self._keep_reading(pod, has_ended=state == "terminated")
            is_done = deadline < float("inf") and all(state == "waiting" for _, state in unread)
            if (is_done or time.monotonic() > deadline) and self._lines.empty():
                return
            look_at = time.monotonic() + (_LOOK_SECONDS if deadline == float("inf") else _LOOK_SECONDS / 4)
            with contextlib.suppress(queue.Empty):
                while (left := look_at - time.monotonic()) > 0:
                    yield self._lines.get(timeout=left)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while self._lines.get_nowait():
                pass

    def _keep_reading(self, pod: Object, has_ended: bool) -> None:
        name = pod["metadata"]["name"]
        if name not in self._threads or not self._threads[name].is_alive():
            log = self._logs.setdefault(name, PodLog(self._connection, pod))
            self._threads[name] = threading.Thread(target=self._read, args=(log, has_ended), daemon=True)
            self._threads[name].start()

    def _read(self, log: PodLog, has_ended: bool) -> None:
        started = time.monotonic()
        try:
            for _, line in log.read(follow="false" if has_ended else "true"):
                if self._closed:
                    return
                self._lines.put(line)
        except Error as error:  # the next look at the pods tries again
            was_only_quiet = time.monotonic() > started + _END_SECONDS
            self._failures[log.name] = 0 if was_only_quiet else self._failures[log.name] + 1
            if self._failures[log.name] == _FAILURES_IN_SILENCE:
                self._lines.put(log.complaint(error))
            has_ended &= self._failures[log.name] >= _FAILURES_IN_SILENCE
        if has_ended:
            self._read_to_the_end.add(log.name)


def state_of(pod: Object) -> str:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((state for each in statuses if each["name"] == TRAINER for state in each.get("state", {})), "waiting")
