"""Decides when a rank's next snapshot is due.

Frequent snapshots slow training down, and rare ones make a fault repeat more steps. So the interval follows from what a
snapshot costs, and from how often the job has had faults lately.
"""

import collections
import math
import statistics

from ddpjob.session.group import Group
from ddpjob.wire.settings import JobSettings

# Of training time, for all ranks together: in a calm job, and at most.
_CALM_SHARE, _MOST_SHARE = 0.009, 0.05
# Any rank's snapshot stalls all ranks, so the two that take them split that time.
_BACKUP_PART = 2 / 9
_CHEAP_SECONDS = 0.01
# Of the usual pause, after a snapshot that had to be left out.
_RETRY_PART = 0.25
# Of training time for marks: in a calm job, where the snapshots give up as much, and while faults are frequent.
CALM_FOR_MARKS, MOST_FOR_MARKS = 0.005, 0.025
_FREQUENT_FAULTS_PER_SECOND = 1 / 600
# Of the faults, those that go back to a snapshot in spite of marks: they hit an optimizer's step, or a whole node.
_UNRESCUED_PART = 0.4


def part_of(group: Group) -> float:
    """This rank's part of the time for snapshots. Rank 0 and the first rank of the second node take them."""
    backup = _BACKUP_PART if group.size > group.local_size else 0.0
    return {0: 1 - backup, group.local_size: backup}.get(group.rank, 0.0)


class Cadence:
    def __init__(self, part: float, settings: JobSettings, now: float) -> None:
        self.due_at = now if part else math.inf
        # Of training time. It is 0 unless every step leaves a mark.
        self.marks_share = 0.0
        self._part = part
        self._faults = settings.recent_faults
        self._faults_since = now - settings.recent_seconds
        self._costs: collections.deque[float] = collections.deque(maxlen=5)

    def note_snapshot(self, seconds: float, now: float) -> None:
        if not self._part:
            return
        self._costs.append(seconds)
        cost = statistics.median_low(self._costs)
        # A small state's first snapshot is mostly code that runs for the first time, so it is measured again.
        is_known = len(self._costs) > 1 or cost > _CHEAP_SECONDS
        self.due_at = now + is_known * cost / (self._share(cost, now) * self._part)

    def note_wait(self, seconds: float, now: float) -> None:
        """The next step has waited for the last snapshot's copy, which is part of its cost."""
        if self._costs:
            self.note_snapshot(self._costs.pop() + seconds, now)

    def most_for_marks(self, now: float) -> float:
        return MOST_FOR_MARKS if self._faults_per_second(now) > _FREQUENT_FAULTS_PER_SECOND else CALM_FOR_MARKS

    def note_skip(self, now: float) -> None:
        """After `note_snapshot`, for one that has copied nothing. Its cost says nothing of the next one's."""
        if self._costs:
            self._costs.pop()
            self.due_at = now + (self.due_at - now) * _RETRY_PART

    def stop(self) -> None:
        self._part, self.due_at = 0.0, math.inf

    def _share(self, cost: float, now: float) -> float:
        """Young's rule: the least time is lost when snapshots take as much of it as repeated steps do."""
        faults_per_second = self._faults_per_second(now) * (_UNRESCUED_PART if self.marks_share else 1)
        calm = _CALM_SHARE - min(self.marks_share, CALM_FOR_MARKS)
        return min(_MOST_SHARE, max(calm, math.sqrt(cost * faults_per_second / 2)))

    def _faults_per_second(self, now: float) -> float:
        return self._faults / max(1.0, now - self._faults_since)
