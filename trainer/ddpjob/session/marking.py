"""Leaves a mark after every step, as long as that is cheap, so that a fault costs only the step that it hits.

A mark is much smaller than a snapshot. It puts this rank's own state, such as its random state, into the agent's
memory, and copies none of the large tensors. When a worker dies, the survivors still have the weights and optimizer
state of the last step, and the dead worker's mark has the rest. `rescue.py` puts the two together.
"""

import collections
import math
import threading
import time
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from ddpjob.session.cadence import Cadence
from ddpjob.session.replicas import Owner
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.snapshots.marks import Heading, MarkFile
from ddpjob.state import rank_part, replica_digests
from ddpjob.state.background import before_optimizer_steps
from ddpjob.state.mark import Mark

# Of training time, for a mark now and then that only finds out whether marks have become cheap enough.
_TRIAL_SHARE = 0.0002
_MARKS_PER_AUDIT = 256
_BLIND = "the script edits single values of a large tensor through .data, outside its optimizer's step"


class Marking:
    def __init__(self, session: Owner, file: MarkFile, name: bytes, cadence: Cadence, stopwatch: Stopwatch) -> None:
        """`name` tells this session's marks from all others."""
        self._due_at = 0.0
        self._session, self._file, self._name = session, file, name
        self._cadence, self._stopwatch = cadence, stopwatch
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=3)
        self._last: tuple[int, float] | None = None
        self._mark: Mark | None = None
        # Whoever holds it keeps the optimizers from stepping.
        self._lock = threading.Lock()
        self._hook: RemovableHandle | None = None
        self._marks_until_audit = 0
        # It doubles with each audit that decides nothing.
        self._audit_gap = 1
        # Of all bytes of the mark's large tensors, while an audit is under way.
        self._audit_digest: int | None = None
        self._has_passed_audit = False

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def take(self, step: int) -> None:
        with self._stopwatch.snapshot(counts_as_stall=False), torch.no_grad():
            session, group, started = self._session, self._session.group, time.monotonic()
            registry = session.registry
            mark = Mark(session.cursor, registry.objects, session.extras.state_dict(), registry.differing)
            part = rank_part.sketch(registry.own) if registry.own else b""
            self._file.write(group.local_rank, Heading(self._name, step, group.rank, group.size, mark.digest), part)
            if self._plan_next(step, started):
                self._keep(mark)

    def with_mark(self, action: Callable[[Mark], None]) -> None:
        """From any thread. Does nothing once an optimizer has begun its next step, and holds them back meanwhile."""
        with self._lock:
            if self._mark is not None and self._has_passed_audit:
                action(self._mark)

    def stop(self) -> None:
        self._due_at, self._cadence.marks_share = math.inf, 0.0
        self._drop()

    def _plan_next(self, step: int, started: float) -> bool:
        """Marks help only if every step has one. So it is all steps or none, and True for all."""
        now = time.monotonic()
        self._costs.append(now - started)
        if self._last is not None:
            self._step_seconds.append((started - self._last[1]) / max(1, step - self._last[0]))
        self._last, cost = (step, now), min(self._costs)
        share = cost / max(self._step_seconds, default=math.inf)
        if share <= self._cadence.most_for_marks(now):
            self._due_at, self._cadence.marks_share = 0.0, share
            return bool(self._step_seconds)
        # The first ones are mostly code that runs for the first time.
        is_known = len(self._costs) == self._costs.maxlen
        self._due_at, self._cadence.marks_share = now + is_known * cost / _TRIAL_SHARE, 0.0
        self._drop()
        return False

    def _keep(self, mark: Mark) -> None:
        self._hook = self._hook or before_optimizer_steps(self._before_step)
        is_audited = self._marks_until_audit <= 0
        self._marks_until_audit -= 1
        if is_audited:
            self._marks_until_audit, self._audit_gap = self._audit_gap - 1, min(2 * self._audit_gap, _MARKS_PER_AUDIT)
        with self._lock:
            self._mark = mark
            self._audit_digest = replica_digests.digest_of(mark.large_tensors) if is_audited else None

    def _drop(self) -> None:
        with self._lock:
            self._mark = None
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def _before_step(self) -> None:
        with self._lock:
            mark, self._mark = self._mark, None
        if mark is not None and self._audit_digest is not None:
            self._audit(mark, self._audit_digest)

    def _audit(self, mark: Mark, digest: int) -> None:
        """A sample misses a small edit. A script that makes those gets no rescue."""
        with torch.no_grad():
            if not mark.holds():  # an edit that shows may hide one that does not
                return
            self._has_passed_audit = replica_digests.digest_of(mark.large_tensors) == digest
        if self._has_passed_audit:
            self._marks_until_audit, self._audit_gap = _MARKS_PER_AUDIT - 1, 1
            return
        self._due_at, self._cadence.marks_share = math.inf, 0.0
        if self._session.was_rescued:
            self._session.admit(
                f"{_BLIND}, and the run has resumed from a snapshot that may hold such an edit too early. Edit the "
                "tensor itself under torch.no_grad()"
            )
        elif self._session.group.is_main:
            self._session.log.info("%s, so a fault goes back to the last regular snapshot", _BLIND)
