"""Measures where a worker's time goes: to new steps, repeated steps, waiting for data, or snapshots.

The job's goodput is computed from this. It also times each rank's own work in a step, which shows stragglers. It adds
no collective to a step, and never waits for the GPU.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddpjob.session.agent_link import has_agent
from ddpjob.session.step_probe import StepProbe
from ddpjob.wire.counters import Counters, Part

# A script with a loop of its own never ends a step.
_MAX_MARKS = 4096
# Looking up an enum's member is slow, and each step needs these.
_USEFUL, _REPEATED = Part.USEFUL, Part.REPEATED


class OwnTime:
    """A rank's time for a step, without its waits for the others. Whole steps take all ranks equally long."""

    def __init__(self, counters: Counters, device: torch.device) -> None:
        self._counters = counters
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._now: Callable[[], Any] = self._record_event if self._on_gpu else time.monotonic_ns
        # Starts and stops in turn. On a GPU they are events, since the host runs ahead of the device.
        self._marks: list[Any] = []
        self._finished: collections.deque[list[Any]] = collections.deque(maxlen=64)

    def __reduce__(self) -> tuple[Any, ...]:
        """A prepared model holds this. Its copy, such as a moving average, measures nothing."""
        return _unread, ()

    def resume(self) -> None:
        if not len(self._marks) % 2 and len(self._marks) < _MAX_MARKS:
            self._marks.append(self._now())

    def pause(self, *_: object) -> None:
        if len(self._marks) % 2:
            self._marks.append(self._now())

    def start_over(self) -> None:
        self._marks = [self._now()]

    def end_step(self) -> None:
        marks, now = self._marks, self._now()
        self._marks = [now]
        if len(marks) % 2:
            marks.append(now)
        if not self._on_gpu:
            self._counters.add_own_time(sum(marks[1::2]) - sum(marks[::2]))
            return
        self._finished.append(marks)
        while self._finished and all(mark.query() for mark in self._finished[0]):
            marks = self._finished.popleft()
            spans = zip(marks[::2], marks[1::2], strict=True)
            self._counters.add_own_time(int(1e6 * sum(start.elapsed_time(stop) for start, stop in spans)))

    def _record_event(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def _unread() -> OwnTime:
    return OwnTime(Counters(), torch.device("cpu"))


class Stopwatch:
    """From the start of the first loop, every moment goes to one part."""

    def __init__(self, counters: Counters, device: torch.device, furthest_step: int) -> None:
        self.own_time = OwnTime(counters, device)
        self._counters = counters
        self._furthest_step = furthest_step
        self._part = Part.USEFUL
        self._since = 0

    def begin_loop(self, step: int) -> None:
        if not self._since:
            self._counters.first_step = step
            self._since = self._counters.began_at = time.monotonic_ns()
        self._counters.steps_before_loop = self._counters.steps_done
        if has_agent():
            StepProbe.follow(self._counters)
        self.work()
        self.own_time.start_over()

    def work(self) -> None:
        self.switch(_REPEATED if self._counters.step < self._furthest_step else _USEFUL)

    def switch(self, part: Part) -> int:
        """Returns how long the last part ran."""
        if not self._since:
            return 0
        now = time.monotonic_ns()
        spent = now - self._since
        self._counters.cells[self._part] += spent
        self._part, self._since = part, now
        return spent

    def end_step(self) -> None:
        self.work()
        self._counters.stepped_at = self._since
        self.own_time.end_step()

    @contextlib.contextmanager
    def snapshot(self, counts_as_stall: bool = True) -> Iterator[None]:
        self.own_time.pause()
        self.switch(Part.SNAPSHOT)
        try:
            yield
        finally:
            spent = self.switch(Part.USEFUL)
            self._counters.last_stall = spent if counts_as_stall else self._counters.last_stall
            self.work()
            self.own_time.resume()
