"""Saving where each rank has state of its own. A snapshot then counts only once it has every rank's part."""

import math
import threading
import time
from typing import Literal, NamedTuple

from ddpjob.session.group import Group
from ddpjob.session.saver import OwnState, Saver
from ddpjob.session.schedule import Due, Schedule
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.session.writer import SAVE_SECONDS, Draft, Writer
from ddpjob.snapshots.peers import Peers
from ddpjob.snapshots.relay import CompleteSet, LostSet, Part, Place, Plan, Relay
from ddpjob.snapshots.slots import Slot, State
from ddpjob.state import rank_part

# How long a rank waits for the others' parts of a step. Not for ever: with uneven data they may be waiting for it.
_PARTS_SECONDS = 10.0
_RANK_0 = frozenset([0])


class _Open(NamedTuple):
    place: Place
    draft: Draft
    commits: bool


class SetSaver(Saver):
    def __init__(self, group: Group, own: OwnState, schedule: Schedule, writer: Writer, stopwatch: Stopwatch) -> None:
        """Collective."""
        super().__init__(group.rank, own, schedule, writer, stopwatch)
        self._open: _Open | None = None
        self._finished = threading.Condition()
        # The snapshot from where the script has left its last loop.
        self._left_behind: Slot | None = None
        self._agreeing_seconds = 0.0
        self._loops_ended = 0
        door = group.decide(0, lambda: Relay(group.size, is_one_node=group.size == group.local_size).door)
        self._peers = Peers(door, group.rank, self._finish)

    def is_due(self, step: int) -> bool:
        return self._plan_for(step, self._schedule.due(step)) is not None or bool(self._schedule.names)

    def at_safe_point(self, step: int) -> None:
        due = self._schedule.due(step)
        plan = self._plan_for(step, due)
        if plan is None and self._schedule.is_requested and self._rank_0_suffices:
            self._save(step, State.WHOLE, commit=True)
        elif self._schedule.names:
            self._save(step, State.EMPTY, commit=False)  # no run resumes from a named checkpoint, so it needs no parts
        if plan is None:
            return
        self._peers.note_done(step)
        place = Place("step", step, self._loops_ended)
        self._contribute(place, plan.holders, State.WHOLE, commit=due in (Due.COMMIT, Due.PAUSE))
        if self._rank != 0 and self._schedule.expects_commit(step):
            self._schedule.note_commit(step)
        if plan.pauses:
            self._wait_for_parts(math.inf)
            self._pause(step, says_so=due is Due.PAUSE)

    def at_loop_end(self, step: int) -> None:
        place = self._end_loop("end of loop", step)
        if self._rank_0_suffices:
            super().at_loop_end(step)
            return
        commit = self._schedule.is_requested or step > self._schedule.committed_step
        self._write_names(step)
        self._left_behind = None
        self._contribute(place, _RANK_0, State.WHOLE if commit else None, commit)
        with self._stopwatch.snapshot(counts_as_stall=False):
            self._wait_for_parts(SAVE_SECONDS)  # another rank may still be evaluating
            self._keeper.wait_for_commits()

    def after_leaving_loop(self, step: int) -> None:
        place = self._end_loop("break", step)
        if self._rank_0_suffices:
            super().after_leaving_loop(step)
            return
        self._write_names(step)
        state = State.PROVISIONAL if self._schedule.is_requested or self._writer.has_spare_slot else None
        self._left_behind = self._contribute(place, _RANK_0, state, commit=False)

    def after_abandoning_loop(self) -> None:
        super().after_abandoning_loop()
        self._loops_ended, self._left_behind = self._loops_ended + 1, None

    def outside_loop(self, step: int) -> None:
        if self._rank_0_suffices:
            super().outside_loop(step)
            return
        self._write_names(step)
        # The other ranks may not be here, so the checkpoint is the set that they gave as they left the loop.
        if self._schedule.is_requested and self._left_behind is not None and self._wait_for_parts(SAVE_SECONDS):
            if self._left_behind.state is State.EMPTY:  # its set was lost
                return
            self._left_behind.confirm()
            self._left_behind.pin_for_step(True)
            self._keeper.start_commit()
            self._keeper.wait_for_commits()
            self._schedule.note_commit(step)

    def close(self, is_clean: bool) -> None:
        if is_clean:
            self._peers.close()
            self._settle_open_set(SAVE_SECONDS if self._left_behind is not None else _PARTS_SECONDS)
        else:
            self._take_open_set()
        super().close(is_clean)

    @property
    def _rank_0_suffices(self) -> bool:
        """DDP is about to replace the other ranks' own state with rank 0's."""
        return all(getattr(item, "follow_rank_0", False) for item in self.own.values())

    def _end_loop(self, kind: Literal["end of loop", "break"], step: int) -> Place:
        self._loops_ended += 1
        return Place(kind, step, self._loops_ended - 1)

    def _plan_for(self, step: int, due: Due | None) -> Plan | None:
        # A rank that expects rank 0 to commit stops for that, so that the commit is of this very step.
        expects_commit = self._schedule.expects_commit(step)
        if due is None and not expects_commit:
            return self._peers.plan_for(step, None)
        holders = [self._rank] * (due is not None) + [0] * expects_commit
        started = time.perf_counter()
        plan = self._peers.plan_for(step, Plan(step, frozenset(holders), pauses=due is Due.PAUSE))
        self._agreeing_seconds += time.perf_counter() - started
        return plan

    def _contribute(self, place: Place, holders: frozenset[int], state: State | None, commit: bool) -> Slot | None:
        """Sends this rank's part. A holder first copies the replicated state, unless `state` is None."""
        agreeing, self._agreeing_seconds, step = self._agreeing_seconds, 0.0, place.step
        if self._rank not in holders or state is None:
            self._peers.send(Part(place, holders, rank_part.pack(self.own)))
            return None
        commit |= self._settle_open_set(_PARTS_SECONDS) and state is State.WHOLE
        if commit:
            self._schedule.note_commit(step)
        with self._stall(commit, agreeing):
            draft = self._writer.begin(step, state, commit)
            self._open = draft and _Open(place, draft, commit)
            self._peers.send(Part(place, holders, rank_part.pack(self.own)))
            if draft is not None and draft.slot is None:
                self._settle_open_set(SAVE_SECONDS if place.kind == "end of loop" else _PARTS_SECONDS)
        return draft and draft.slot

    def _finish(self, news: CompleteSet | LostSet) -> None:
        with self._finished:
            if (waiting := self._open) is None or waiting.place != news.place:
                return
            try:
                if isinstance(news, CompleteSet):
                    waiting.draft.finish(news.parts)
                elif waiting.commits and news.place.kind != "step":  # after a step, a rank's crash is the usual cause
                    self._say_lost(waiting)
            except OSError as error:
                self._writer.report_problem(f"the ranks' state of step {news.place.step} cannot be kept: {error}")
            self._open = None
            self._finished.notify_all()

    def _say_lost(self, lost: _Open) -> None:
        self._writer.report_problem(
            f"step {lost.place.step} has no checkpoint, since not every rank got there. "
            "All ranks must take the same steps, and leave a loop in the same way"
        )

    def _wait_for_parts(self, seconds: float) -> bool:
        with self._finished:
            return self._finished.wait_for(lambda: self._open is None, min(seconds, threading.TIMEOUT_MAX))

    def _settle_open_set(self, seconds: float) -> bool:
        """Waits for parts that are still on their way, and then gives their set up. True if a commit was lost."""
        self._wait_for_parts(seconds)
        if (lost := self._take_open_set()) is None or not lost.commits:
            return False
        self._say_lost(lost)
        return True

    def _take_open_set(self) -> _Open | None:
        with self._finished:
            waiting, self._open = self._open, None
        return waiting

    def _write_names(self, step: int) -> None:
        if names := self._schedule.take_names():
            with self._stopwatch.snapshot():
                self._writer.write_named(step, names)

    def _save(self, step: int, state: State, commit: bool) -> Slot | None:
        """This rank alone. It may need the slot that waits for parts."""
        self._settle_open_set(_PARTS_SECONDS)
        return super()._save(step, state, commit)

    def _parts_at_hand(self) -> list[bytes]:
        return []
