"""A worker's counters, in memory that it shares with its agent.

A write costs a step next to nothing, and the agent can read them from a worker that is frozen or dead.
"""

import contextlib
import enum
import mmap
import os
import time
from collections.abc import Iterator
from typing import overload

_SIZE = mmap.PAGESIZE
_OWN_TIMES = range(32, 64)


class Part(enum.IntEnum):
    """The cells that count where the worker's nanoseconds have gone."""

    USEFUL = 16
    DATA = 17
    SNAPSHOT = 18
    REPEATED = 19


class _Cell:
    def __init__(self, index: int) -> None:
        self._index = index

    @overload
    def __get__(self, counters: None, owner: type) -> "_Cell": ...
    @overload
    def __get__(self, counters: "Counters", owner: type) -> int: ...
    def __get__(self, counters: "Counters | None", owner: type) -> "int | _Cell":
        return self if counters is None else counters.cells[self._index]

    def __set__(self, counters: "Counters", value: int) -> None:
        counters.cells[self._index] = value


class Counters:
    step = _Cell(0)
    epoch = _Cell(1)
    passed_step = _Cell(2)
    # Since this worker started.
    steps_done = _Cell(3)
    samples_done = _Cell(4)
    # Both by `time.monotonic_ns`, which all processes of a machine share.
    last_progress = _Cell(5)
    busy_until = _Cell(6)
    # The only cell that the agent writes.
    pause_wanted = _Cell(8)
    # Where the first loop began, and where the current one will end, or 0.
    first_step = _Cell(9)
    total_steps = _Cell(10)
    # By `time.monotonic_ns`: the start of the first loop, and the end of the last step.
    began_at = _Cell(11)
    stepped_at = _Cell(12)
    # The last snapshot's nanoseconds.
    last_stall = _Cell(13)
    gpu_memory = _Cell(14)
    _own_times_added = _Cell(15)

    def __init__(self, file: int = -1) -> None:
        """Maps `file`, or private memory where no agent is reading."""
        if file >= 0:
            os.ftruncate(file, _SIZE)
        self.cells = memoryview(mmap.mmap(file, _SIZE)).cast("q")

    def seconds(self, part: Part) -> float:
        return self.cells[part] / 1e9

    def add_own_time(self, nanoseconds: int) -> None:
        count = self._own_times_added
        self.cells[_OWN_TIMES[count % len(_OWN_TIMES)]] = nanoseconds
        self._own_times_added = count + 1

    def own_times(self) -> list[int]:
        """Of the last steps, in no order."""
        return [self.cells[cell] for cell in _OWN_TIMES[: self._own_times_added]]

    @property
    def idle_seconds(self) -> float:
        return max(0, time.monotonic_ns() - max(self.last_progress, self.busy_until)) / 1e9

    def note_progress(self) -> None:
        self.last_progress = time.monotonic_ns()

    def allow(self, seconds: float) -> None:
        """Puts off the hang rule."""
        self.busy_until = max(self.busy_until, time.monotonic_ns() + int(min(seconds, 1e9) * 1e9))

    @contextlib.contextmanager
    def busy(self, seconds: float) -> Iterator[None]:
        outer = self.busy_until
        self.allow(seconds)
        try:
            yield
        finally:
            self.note_progress()
            self.busy_until = outer
