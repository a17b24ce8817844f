"""Works out a worker's recent time per step, by sampling the counters that it shares with its agent.

The figures feed the job's status, its metrics, and the search for a rank that is slower than the others.
"""

import collections
import statistics
from typing import NamedTuple

from ddpjob.wire.counters import Counters
from ddpjob.wire.protocol import OwnTime

_SAMPLE_NANOSECONDS = 10**9
_SAMPLES = 10


class _Sample(NamedTuple):
    stepped_at: int
    steps: int
    # The median of the last steps, so that an evaluation or a pause now and then does not count.
    own_seconds: float


class Pace:
    def __init__(self, rank: int, counters: Counters) -> None:
        self._rank = rank
        self._counters = counters
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES)

    def sample(self) -> None:
        counters = self._counters
        is_due = not self._samples or counters.stepped_at > self._samples[-1].stepped_at + _SAMPLE_NANOSECONDS
        if is_due and (own_times := counters.own_times()):
            self._samples.append(_Sample(counters.stepped_at, counters.steps_done, statistics.median(own_times) / 1e9))

    @property
    def step_seconds(self) -> float | None:
        counters = self._counters
        stepped_at, steps = counters.stepped_at, counters.steps_done
        first = next(iter(self._samples.copy()), None)
        if first is None or steps <= first.steps or stepped_at <= first.stepped_at:
            return None
        return (stepped_at - first.stepped_at) / (steps - first.steps) / 1e9

    @property
    def own_time(self) -> OwnTime | None:
        if not (seconds := [sample.own_seconds for sample in self._samples.copy()]):
            return None
        return OwnTime(self._rank, statistics.median(seconds), min(seconds) if len(seconds) == _SAMPLES else None)
