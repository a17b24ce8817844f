"""Decides what is due between two steps: a snapshot, a checkpoint, a pause for a planned stop, or nothing.

It goes by the clock, the step count, and what the script and the agent have asked for.
"""

import enum
import math
import time
from collections.abc import Callable

from ddpjob.errors import Error
from ddpjob.session.cadence import Cadence, part_of
from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.storage.store import check_name
from ddpjob.wire.settings import JobSettings

_MAX_NAMES = 16


class Due(enum.Enum):
    SNAPSHOT = enum.auto()
    COMMIT = enum.auto()
    # A commit, after which the workers wait to be killed.
    PAUSE = enum.auto()


class Schedule:
    def __init__(self, group: Group, keeper: Keeper, settings: JobSettings, step: int) -> None:
        self.cadence = Cadence(part_of(group) if keeper.outlives_worker else 0, settings, time.monotonic())
        # Work for the last snapshot still runs beside the training, and the next one would have to wait for it.
        self.is_busy: Callable[[], bool] = lambda: False
        self.committed_step = step
        # The script has asked for a checkpoint, or for named ones.
        self.is_requested = False
        self.names: list[str] = []
        # This rank has asked as well, though only rank 0's call counts.
        self.has_asked = False
        self.has_named = False
        # With sharded state every rank writes a named checkpoint.
        self.takes_names = self._is_main = group.is_main
        self._keeper = keeper
        self._every_steps = settings.checkpoint_every_steps
        self._every_seconds = (group.is_main and settings.checkpoint_every_seconds) or math.inf
        self._commit_at = time.monotonic() + self._every_seconds

    @property
    def has_requests(self) -> bool:
        return self.is_requested or bool(self.names)

    def request(self, name: str | None) -> None:
        if name is None:
            self.is_requested, self.has_asked = self._is_main, True
            return
        check_name(name)
        self.has_named = True
        if self.takes_names and name not in self.names:
            if len(self.names) == _MAX_NAMES:
                raise Error(f"one step can be saved under {_MAX_NAMES} names at most.")
            self.names.append(name)

    def due(self, step: int) -> Due | None:
        counters = self._keeper.counters
        if counters.pause_wanted:
            return Due.PAUSE
        now = time.monotonic()
        is_time = now >= self._commit_at or counters.commit_wanted
        if (self._is_main and self.expects_commit(step)) or (is_time and not self._keeper.committing):
            return Due.COMMIT
        return Due.SNAPSHOT if now >= self.cadence.due_at and not self.is_busy() else None

    def expects_commit(self, step: int) -> bool:
        """As far as any rank can tell by itself, without rank 0's clock."""
        every = self._every_steps
        return self.has_asked or (every > 0 and step // every > self.committed_step // every)

    def take_names(self) -> tuple[str, ...]:
        names, self.names, self.has_named = tuple(self.names), [], False
        return names

    def note_commit(self, step: int) -> None:
        self.is_requested, self.has_asked, self.committed_step = False, False, step
        self._keeper.counters.commit_wanted = 0
        self._commit_at = time.monotonic() + self._every_seconds
