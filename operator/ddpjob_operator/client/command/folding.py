"""Folds a line that several ranks print alike into one line, marked with the number of those ranks.

To do so, it holds each line back for a moment, in which the other ranks can print theirs.
"""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from ddpjob_operator.client.log_lines import LogLine

_MAX_HELD = 10_000


@dataclass
class _Held:
    text: str
    sources: list[str]
    since: float


class Folder:
    def __init__(self, hold_seconds: float) -> None:
        self.ranks = 1
        self._hold_seconds = hold_seconds
        self._held: collections.deque[_Held] = collections.deque()
        self._by_text: dict[str, collections.deque[_Held]] = {}

    def add(self, line: LogLine, now: float) -> None:
        """A rank that repeats itself starts a new line."""
        alike = self._by_text.setdefault(line.text, collections.deque())
        joined = None
        for held in reversed(alike):
            if line.source in held.sources:
                break
            joined = held
        if joined is not None:
            joined.sources.append(line.source)
        else:
            alike.append(_Held(line.text, [line.source], now))
            self._held.append(alike[-1])

    def due(self, now: float) -> Iterator[tuple[str, str]]:
        """Marks and texts, in the order in which they were first printed."""
        while self._held:
            first = self._held[0]
            if (
                len(first.sources) < self.ranks
                and now < first.since + self._hold_seconds
                and len(self._held) < _MAX_HELD
            ):
                return
            self._held.popleft()
            self._by_text[first.text].popleft()
            if not self._by_text[first.text]:
                del self._by_text[first.text]
            kind = first.sources[0].partition(" ")[0]
            yield first.sources[0] if len(first.sources) == 1 else f"{len(first.sources)} {kind}s", first.text
