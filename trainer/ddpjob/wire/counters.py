"""A worker's counters, such as its step and the time of its last progress, in memory that it shares with its agent.

Unlike a message, a write here costs a step next to nothing. And the agent can still read the counters of a worker
that is frozen or dead.
"""

import contextlib
import ctypes
import enum
import inspect
import mmap
import os
import time
from collections.abc import Iterator

_SIZE = mmap.PAGESIZE
_OWN_TIMES = range(32, 64)


class Part(enum.IntEnum):
    """The cells that count where the worker's nanoseconds have gone."""

    USEFUL = 16
    DATA = 17
    SNAPSHOT = 18
    REPEATED = 19


class Counters(ctypes.Structure):
    """A ctypes field is read and written several times as fast as a property."""

    step: int
    epoch: int
    passed_step: int
    # Since this worker started.
    steps_done: int
    samples_done: int
    # Both by `time.monotonic_ns`, which all processes of a machine share.
    last_progress: int
    busy_until: int
    _unused: int
    # The agent writes this cell and the last three, and no other.
    pause_wanted: int
    # Where the first loop began, and where the current one will end, or 0.
    first_step: int
    total_steps: int
    # By `time.monotonic_ns`: the start of the first loop, and the end of the last step.
    began_at: int
    stepped_at: int
    # The last snapshot's nanoseconds.
    last_stall: int
    gpu_memory: int
    _own_times_added: int
    # The cells of `Part`.
    _useful: int
    _data: int
    _snapshot: int
    _repeated: int
    # `steps_done` at the start of the current loop.
    steps_before_loop: int
    # The step probe's: how long a step's current call has lasted, the longest before it, and when it last looked.
    in_step_call: int
    longest_step_call: int
    probed_at: int
    has_hang_rule: int
    # A visitor's wishes, which the worker clears once it has met them.
    commit_wanted: int
    profile_steps: int

    def __new__(cls, file: int = -1) -> "Counters":
        """Maps `file`, or private memory where no agent is reading."""
        if file >= 0:
            os.ftruncate(file, _SIZE)
        counters = cls.from_buffer(memory := mmap.mmap(file, _SIZE))
        counters.cells = memoryview(memory).cast("q")
        return counters

    def __init__(self, file: int = -1) -> None:
        """That of a Structure would write its argument into the first field."""
        self.cells: memoryview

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


Counters._fields_ = [(name, ctypes.c_int64) for name in inspect.get_annotations(Counters)]
