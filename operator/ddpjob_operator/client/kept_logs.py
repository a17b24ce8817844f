"""Reads the log files that agents write into a job's output folder. They have the lines that pods' logs have lost."""

import collections
import contextlib
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator

from ddpjob.wire.log_files import LogFile
from ddpjob_operator.client.log_lines import LogLine, LogQuery
from ddpjob_operator.client.outputs import Output

# A line with its time, as `pod_logs.in_utc` gives it.
Stamped = tuple[bytes, LogLine]

_LINE = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6})Z (.*)", re.DOTALL)
_INDEX = re.compile(r".*-(\d+)-[0-9a-f]+")


class KeptLogs:
    def __init__(self, output: Output, folder: str, query: LogQuery) -> None:
        """`folder` is one job's, below the output folder."""
        self._output, self._folder, self._query = output, folder, query
        self._sizes = self._list()
        self.files = sorted(self._sizes)

    def lines(self, files: Iterable[LogFile]) -> Iterator[Stamped]:
        """In order. One attempt is in memory at a time, and with a tail only the files that it needs are read."""
        attempts = [list(group) for _, group in itertools.groupby(files, key=lambda file: file.attempt)]
        if (tail := self._query.tail) is None:
            for attempt in attempts:
                yield from self._of_attempt(attempt)
            return
        found: list[Stamped] = []
        while attempts and len(found) < tail:
            found[:0] = self._of_attempt(attempts.pop())
        yield from found

    def new_lines(self) -> list[Stamped]:
        """Those that were written since the files were last listed."""
        before, self._sizes = self._sizes, self._list()
        grown = (file for file in sorted(self._sizes) if self._sizes[file] > before.get(file, 0))
        found = (entry for file in grown for entry in reversed([*self._backwards(file, before.get(file, 0))]))
        return sorted(found, key=lambda entry: entry[0])

    def _list(self) -> dict[LogFile, int]:
        listed = self._output.files(self._folder).items()
        sizes = {LogFile.named(name.removeprefix(f"{self._folder}/")): file.size for name, file in listed}
        return {file: size for file, size in sizes.items() if file and may_hold(file, self._query)}

    def _of_attempt(self, files: list[LogFile]) -> Iterator[Stamped]:
        by_speaker: dict[tuple[str, str], list[LogFile]] = collections.defaultdict(list)
        for file in files:
            by_speaker[file.speaker, file.pod].append(file)
        newest_first = (
            itertools.chain.from_iterable(map(self._backwards, reversed(parts))) for parts in by_speaker.values()
        )
        merged = heapq.merge(*reversed([*newest_first]), key=lambda entry: entry[0], reverse=True)
        return reversed([*itertools.islice(merged, self._query.tail)])

    def _backwards(self, file: LogFile, since: int = 0) -> Iterator[Stamped]:
        """The wanted lines that end after the byte `since`, and within the size that was listed."""
        data, source = b"", source_of(file)
        with contextlib.suppress(FileNotFoundError):  # the size limit has just removed it
            data = self._output.read(f"{self._folder}/{file.name}")[: self._sizes[file]]
        data = data[data.rfind(b"\n", 0, since) + 1 : data.rfind(b"\n") + 1]
        # A search passes over most parts, without looking at their lines.
        if (text := self._query.text.lower()) and text not in data.decode(errors="replace").lower():
            return
        for raw in reversed(data.split(b"\n")):
            if (not text or text in raw.decode(errors="replace").lower()) and (found := _LINE.fullmatch(raw)):
                line = LogLine(found[2].decode(errors="replace"), source, file.pod, attempt=file.attempt)
                if self._query.takes(line):
                    yield found[1] + b"000", line


def may_hold(file: LogFile, query: LogQuery) -> bool:
    return LogLine("", source_of(file), file.pod, attempt=file.attempt).is_from(query.rank, query.attempt)


def source_of(file: LogFile) -> str:
    kind, _, node = file.speaker.partition(" ")
    if kind != "agent":
        return file.speaker
    return f"pod {found[1] if (found := _INDEX.fullmatch(file.pod)) else node}"
