"""Merges all that a job has printed into one stream, in order of time.

Lines come from the pods' logs. For what those no longer have, they come from the copies in the output folder. Each
attempt of each pod is read from only one of the two, so no line is shown twice.
"""

import collections
import contextlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from datetime import timezone

from ddpjob.wire.log_files import LogFile, folder_of_job
from ddpjob_operator.client.connection import Connection
from ddpjob_operator.client.fit_script import HISTORY_MARK
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.kept_logs import KeptLogs, Stamped, may_hold
from ddpjob_operator.client.log_lines import LogLine, LogQuery
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.client.pod_logs import Following, PodLog, pods_of, state_of
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.kubernetes import Object


class JobLog:
    def __init__(self, connection: Connection, job: Job, open_output: Callable[[], Output], query: LogQuery) -> None:
        self._connection, self._job, self._open_output = connection, job, open_output
        self._query, self._tail, self._attempt = query, query.tail, query.attempt
        self._logs: list[PodLog] = []
        # For each pod whose log could be read, the first attempt that the log still has, or 0 for all.
        self._has_from: dict[str, int] = {}
        # The kept lines of pods that have started or come back meanwhile, which `follow` would repeat.
        self._shown: collections.Counter[tuple[str, str]] = collections.Counter()

    def so_far(self) -> Iterator[LogLine]:
        pods = self._pods()
        self._logs = [PodLog(self._connection, pod) for pod in pods if state_of(pod) != "waiting"]
        live = [self._read(log) for log in self._logs]
        sources: list[Iterable[Stamped]] = [*live]
        if self._job.is_kept and self._may_lack_lines(pods) and not self._has_enough(live):
            sources.append(self._kept())
        so_far = filter(self._is_wanted, (line for _, line in heapq.merge(*sources, key=lambda entry: entry[0])))
        yield from so_far if self._tail is None else collections.deque(so_far, maxlen=self._tail)

    def following(self, is_over: Callable[[], bool]) -> Iterator[LogLine]:
        """What comes after `so_far`."""
        with contextlib.closing(Following(self._connection, self._logs)) as following:
            yield from filter(self._is_news, following.lines(self._pods, is_over))

    def _pods(self) -> list[Object]:
        return pods_of(self._connection, self._job)

    def _read(self, log: PodLog) -> list[Stamped]:
        tail = None if self._query.is_selective else self._tail
        entries = log.so_far(tail)
        if log.is_unreadable:
            return entries
        self._has_from[log.name] = 0
        first = next((line.attempt for _, line in entries if line.attempt), 0)
        # An agent names the attempt before any worker's line, so the kubelet has dropped the start of this log.
        is_cut = any(line.attempt is None and not line.source.startswith("pod ") for _, line in entries)
        if self._job.is_kept and tail is None and is_cut and first > 1:
            self._has_from[log.name] = first
            return [entry for entry in entries if entry[1].attempt]
        return entries

    def _may_lack_lines(self, pods: list[Object]) -> bool:
        status, names = self._job.status, {pod["metadata"]["name"] for pod in pods}
        if not status.attempt or (self._attempt or 0) > status.attempt:
            return False
        unborn = {each.name for each in status.pods if not each.seen} - names
        silent = {pod["metadata"]["name"] for pod in pods if pod.get("status", {}).get("phase") == "Pending"}
        whole = {name for name, first in self._has_from.items() if not first}
        return status.pods_named > len(unborn | silent | whole)

    def _has_enough(self, live: list[list[Stamped]]) -> bool:
        """Whether all that was asked for is of the open attempt, and in its pods' logs."""
        status, current = self._job.status, self._job.status.current_attempt
        if current is None or any(member.pod not in self._has_from for member in current.members):
            return self._tail == 0
        since = f"{current.start_time.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S.%f}".encode()
        recent = sum(stamp >= since and self._is_wanted(line) for entries in live for stamp, line in entries)
        return self._attempt == status.attempt or (self._tail is not None and recent >= self._tail)

    def _kept(self) -> Iterator[Stamped]:
        try:
            with self._open_output() as output:
                kept = KeptLogs(output, folder_of_job(self._job.name, self._job.uid), self._query)
                unread = {pod["metadata"]["name"] for pod in self._pods()} - self._has_from.keys()
                for stamp, line in kept.lines(filter(self._needs, kept.files)):
                    if line.pod in unread:
                        self._shown[line.pod, line.text] += 1
                    yield stamp, line
        except Error as error:
            yield b"", LogLine(f"ddpjob: warning: the lines of lost pods may be missing: {error}", "job", "")

    def _needs(self, file: LogFile) -> bool:
        return may_hold(file, self._query) and file.attempt < self._has_from.get(file.pod, math.inf)

    def _is_wanted(self, line: LogLine) -> bool:
        is_warning = line.source == "job"
        return is_warning or (self._query.takes(line) and not line.text.startswith(HISTORY_MARK))

    def _is_news(self, line: LogLine) -> bool:
        if self._shown[line.pod, line.text]:
            self._shown[line.pod, line.text] -= 1
            return False
        return self._is_wanted(line)
