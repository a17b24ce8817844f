"""Does what is due between two steps: takes a snapshot, has a checkpoint written, or pauses for a planned stop.

`Saver` serves a job with one worker. `set_saver.py` extends it to several ranks, and `shards/saver.py` to sharded
state.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NoReturn

import torch

from ddpjob.session.schedule import Due, Schedule
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.session.writer import Writer
from ddpjob.snapshots.relay import Place
from ddpjob.snapshots.slots import Slot, State
from ddpjob.state import rank_part
from ddpjob.state.keys import Key
from ddpjob.wire.messages import Paused

OwnState = Mapping[Key, Any]


def lost_step(step: int) -> str:
    return (
        f"step {step} has no checkpoint, since not every rank got there. "
        "All ranks must take the same steps, and leave a loop in the same way"
    )


class Saver:
    """For a lone worker, which holds all of the state."""

    def __init__(self, rank: int, own: OwnState, schedule: Schedule, writer: Writer, stopwatch: Stopwatch) -> None:
        self._rank = rank
        self.own = own
        self._schedule = schedule
        self._writer = writer
        self._keeper = writer.keeper
        self._stopwatch = stopwatch
        self._loops_ended = 0
        schedule.is_busy = writer.is_busy
        writer.copier.on_wait = self._note_wait

    def is_due(self, step: int) -> bool:
        return self._schedule.due(step) is not None or bool(self._schedule.names)

    def before_loop(self) -> None:
        """A lone worker has no replica to be compared with."""

    def after_step(self, step: int) -> None:
        """At a step's first safe point, whether or not that can save."""

    @property
    def failure(self) -> str | None:
        """Why the run must not succeed."""
        return None

    def at_safe_point(self, step: int, is_first: bool) -> None:
        """Only a request brings a second safe point in one step, or one before a loop's first step."""
        due = self._schedule.due(step)
        if due in (Due.COMMIT, Due.PAUSE) or self._schedule.names:
            self._save(step, State.WHOLE, commit=due in (Due.COMMIT, Due.PAUSE), may_skip=True)
        elif due is Due.SNAPSHOT:
            self._snapshot(step)
        if due is Due.PAUSE:
            self._pause(step)

    def pass_safe_point(self, step: int) -> None:
        """In place of a step's first `at_safe_point`, where this rank cannot save."""

    def at_loop_end(self, step: int) -> None:
        if self._rank == 0:
            self._save_and_wait(step, self._schedule.is_requested or step > self._schedule.committed_step)

    def after_leaving_loop(self, step: int) -> None:
        """A `break` and an exception look alike here, so only a clean exit confirms this snapshot."""
        if self._rank != 0:
            return
        if self._schedule.has_requests or (self._keeper.outlives_worker and self._writer.has_spare_slot):
            self._save(step, State.PROVISIONAL, commit=False)
        if any(slot.pinned_for_names for slot in self._keeper.slots):  # the script may load it next
            self._keeper.wait_for_commits()

    def after_abandoning_loop(self) -> None:
        if self._schedule.is_requested:
            self._schedule.is_requested = False
            self._writer.log.warning("an exception has ended the loop before the safe point that save() waited for")

    def outside_loop(self, step: int) -> None:
        """Rank 0 only. The state may hold the script's later changes, so only a request stores it."""
        if self._schedule.is_requested and step == self._schedule.committed_step > 0:
            self._writer.log.warning(
                "step %d has its checkpoint already, and that is never rewritten. To keep later changes, use "
                "run.save(name) or run.export",
                step,
            )
        self._save_and_wait(step, self._schedule.is_requested)

    def settle(self) -> None:
        """Waits for what the last loop has left open."""

    def commit_left_behind(self) -> None:
        """The script has gone on to its next run. Collective."""
        if self._rank == 0:
            self._keeper.commit_provisional()

    def hang_up(self) -> None:
        """After `close`, in a worker that lives on."""

    def close(self, is_clean: bool) -> None:
        if is_clean:  # otherwise a copy may be stuck behind a collective
            self._writer.copier.close()
        self._keeper.close(commits_provisional=is_clean and self._schedule.is_requested)  # `save()`, then `break`

    def _here(self, step: int) -> Place:
        return Place("step", step, self._loops_ended)

    def _end_loop(self, kind: Literal["end of loop", "break"], step: int) -> Place:
        self._loops_ended += 1
        return Place(kind, step, self._loops_ended - 1)

    def _parts_at_hand(self) -> list[bytes]:
        return [rank_part.pack(self.own)] if self.own else []

    def _save_and_wait(self, step: int, commit: bool) -> None:
        if commit or self._schedule.names:
            self._save(step, State.WHOLE if commit else State.PROVISIONAL, commit)
        with self._stopwatch.snapshot(counts_as_stall=False):
            self._keeper.wait_for_commits()

    def _snapshot(self, step: int) -> None:
        with self._stall(waits_for_commits=False, may_skip=True):
            if (draft := self._writer.begin(step, State.WHOLE, commit=False, is_routine=True)) is not None:
                draft.finish(self._parts_at_hand())

    def _note_wait(self, seconds: float) -> None:
        self._keeper.counters.last_stall += int(seconds * 1e9)
        self._schedule.cadence.note_wait(seconds, time.monotonic())

    def _pause(self, step: int, says_so: bool = True) -> NoReturn:
        self._keeper.counters.passed_step = step
        if says_so:
            self._keeper.tell(Paused())
        while True:  # until the agent ends the attempt
            time.sleep(3600)

    def _save(self, step: int, state: State, commit: bool, may_skip: bool = False) -> Slot | None:
        names = self._schedule.take_names()
        if commit:
            self._schedule.note_commit(step)
        with self._stall(commit or bool(names), may_skip and not names) as can_commit:
            if (draft := self._writer.begin(step, state, commit and can_commit, names)) is None:
                return None
            draft.finish(self._parts_at_hand())
            return draft.slot

    @contextlib.contextmanager
    def _stall(self, waits_for_commits: bool, may_skip: bool, seconds_before: float = 0.0) -> Iterator[bool]:
        """Times a snapshot, for the job's goodput and for the cadence.

        With `may_skip`, it gives False behind a commit that is stuck. The state then stays a snapshot, and training
        goes on. A later commit makes up for it, which is not so for a named checkpoint or for the last one.
        """
        if self._writer.device.type == "cuda":
            torch.cuda.synchronize(self._writer.device)  # finishing the queued steps is training, and no stall
        if self._writer.slots is not None:
            self._writer.slots.begin_timing()
        with self._stopwatch.snapshot():
            can_commit = not waits_for_commits or self._keeper.wait_for_commits(gives_up=may_skip)
            started = time.perf_counter() - seconds_before
            yield can_commit
        if (slots := self._writer.slots) is None:
            self._schedule.cadence.stop()
        elif not slots.has_put_off:  # or it stays due
            seconds = time.perf_counter() - started - slots.set_up_seconds
            self._schedule.cadence.note_snapshot(seconds, time.monotonic())
