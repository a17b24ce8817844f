"""Reads the output that a job's agents have kept in its output folder, for what the pods' own logs no longer have."""

import collections
import contextlib
import heapq
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from ddpjob.wire.log_files import LogFile, folder_of_job
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.log_lines import LogLine
from ddpjob_operator.client.outputs import Output

# A line with its time, as `pod_logs.in_utc` gives it.
Stamped = tuple[bytes, LogLine]

_LINE = re.compile(rb"^(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6})Z ([^\n]*)\n", re.MULTILINE)
_INDEX = re.compile(r".*-(\d+)-[0-9a-f]+")


class KeptLogs:
    def __init__(self, output: Output, job: Job) -> None:
        self._output, self._folder = output, folder_of_job(job.name, job.uid)
        names = (name.removeprefix(f"{self._folder}/") for name in output.files(self._folder))
        self.files = sorted(filter(None, map(LogFile.named, names)))

    def lines(
        self, files: Iterable[LogFile], is_wanted: Callable[[LogLine], bool], tail: int | None
    ) -> Iterator[Stamped]:
        """In order. One attempt is in memory at a time, and with `tail` only the files that it needs are read."""
        attempts = [list(group) for _, group in itertools.groupby(files, key=lambda file: file.attempt)]
        if tail is None:
            for attempt in attempts:
                yield from self._of_attempt(attempt, is_wanted, None)
            return
        found: list[Stamped] = []
        while attempts and len(found) < tail:
            found[:0] = self._of_attempt(attempts.pop(), is_wanted, tail)
        yield from found

    def _of_attempt(
        self, files: list[LogFile], is_wanted: Callable[[LogLine], bool], tail: int | None
    ) -> Iterator[Stamped]:
        by_speaker: dict[tuple[str, str], list[Stamped]] = collections.defaultdict(list)
        for file in reversed(files):
            lines = by_speaker[file.speaker, file.pod]
            if tail is None or len(lines) < tail:
                lines[:0] = (entry for entry in self._read(file) if is_wanted(entry[1]))
        return iter(heapq.merge(*reversed(by_speaker.values()), key=lambda entry: entry[0]))

    def _read(self, file: LogFile) -> Iterator[Stamped]:
        data, source = b"", source_of(file)
        with contextlib.suppress(FileNotFoundError):  # the size limit has just removed it
            data = self._output.read(f"{self._folder}/{file.name}")
        for stamp, text in _LINE.findall(data):
            yield stamp + b"000", LogLine(text.decode(errors="replace"), source, file.pod, attempt=file.attempt)


def source_of(file: LogFile) -> str:
    kind, _, node = file.speaker.partition(" ")
    if kind != "agent":
        return file.speaker
    return f"pod {found[1] if (found := _INDEX.fullmatch(file.pod)) else node}"
