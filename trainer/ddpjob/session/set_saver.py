"""Saves the state of a job with several ranks, each of which holds a whole replica of the model.

One rank copies the replicated state, and every rank sends it the state that is its own, called its part. The parts of
one step form a set. A snapshot counts only once its set is complete and the replicas have been found equal.
"""

import hashlib
import math
import sys
import threading
import time
from typing import NamedTuple

import torch

from ddpjob.session.held import HeldCopies
from ddpjob.session.marking import Marking
from ddpjob.session.replicas import Owner, Replicas
from ddpjob.session.rescue import Rescuer
from ddpjob.session.saver import Saver, lost_step
from ddpjob.session.schedule import Due, Schedule
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.session.writer import SAVE_SECONDS, Draft, Writer
from ddpjob.snapshots.board import TICKET_BYTES
from ddpjob.snapshots.comparisons import Outcome, Verdict
from ddpjob.snapshots.marks import SESSION_BYTES
from ddpjob.snapshots.peers import News, Peers
from ddpjob.snapshots.relay import CompleteSet, LostSet, Part, Place, Plan, Relay
from ddpjob.snapshots.slots import Slot, State
from ddpjob.state import rank_part

# How long a rank waits for the others' parts of a step. Not for ever: with uneven data they may be waiting for it.
_PARTS_SECONDS = 10.0
# The same, where the script has left its loop in good order and asks for a checkpoint.
_REQUEST_SECONDS = 60.0
_RANK_0 = frozenset([0])
# So many of a loop's first steps are compared, with or without a snapshot.
_FIRST_STEPS = 3


class _Open(NamedTuple):
    place: Place
    draft: Draft
    commits: bool


class SetSaver(Saver):
    def __init__(self, session: Owner, schedule: Schedule, writer: Writer, stopwatch: Stopwatch) -> None:
        """Collective."""
        group = session.group
        super().__init__(group.rank, session.registry.own, schedule, writer, stopwatch)
        self._open: _Open | None = None
        self._finished = threading.Condition()
        # The snapshot from where the script has left its last loop.
        self._left_behind: Slot | None = None
        self._agreeing_seconds = 0.0
        self._first_steps_left = 0
        # Every rank stops for the first snapshot unasked. Or it would come a step later, which may be minutes.
        takers = [rank for rank in (0, group.local_size) if rank < group.size]
        self._first_holders = takers if self._keeper.outlives_worker else []
        self._replicas = Replicas(session, lambda digests: self._peers.send(digests))
        self._held = HeldCopies(is_checked=self._replicas.must_be_equal)
        door = group.decide(0, lambda: Relay(group.size, is_one_node=group.size == group.local_size).door)
        self._peers = Peers(door, group.rank, self._hear)
        self._first_on_node = group.rank - group.local_rank
        self._name = hashlib.blake2b(door.token, digest_size=SESSION_BYTES).digest()
        self._marking: Marking | None = None
        self._rescuer: Rescuer | None = None
        if self._keeper.marks is not None and group.device.type == "cpu":
            self._marking = Marking(session, self._keeper.marks, self._name, schedule.cadence, stopwatch)
            if self._first_on_node in takers:  # other nodes have no slots
                self._rescuer = Rescuer(session, self._name, self._marking, writer, lambda: self.failure is None)

    @property
    def failure(self) -> str | None:
        return self._replicas.failure

    def before_loop(self) -> None:
        self._first_steps_left = _FIRST_STEPS
        self._replicas.act()

    def after_step(self, step: int) -> None:
        if self._replicas.news:
            self._replicas.act()
        if self._first_steps_left:
            self._first_steps_left -= 1
            self._offer(self._here(step))

    def is_due(self, step: int) -> bool:
        has_plan = self._plan_for(step, self._schedule.due(step)) is not None
        return has_plan or bool(self._schedule.names) or (self._marking is not None and self._marking.is_due())

    def at_safe_point(self, step: int, is_first: bool) -> None:
        self._follow_schedule(step, is_first)
        if is_first and self._marking is not None and self._marking.is_due() and not self._owes_checkpoint:
            self._marking.take(step)

    def _follow_schedule(self, step: int, is_first: bool) -> None:
        due = self._schedule.due(step)
        plan, self._first_holders = self._plan_for(step, due, is_first), []
        if plan is not None:
            # A part that is sent before the verdict may lack an object, and no later commit makes up for a stop's.
            seconds = math.inf if plan.pauses else _PARTS_SECONDS if plan.waits else 0
            self._compare(self._here(step), seconds)
        if plan is None and self._schedule.is_requested and self._rank_0_suffices:
            self._save(step, State.WHOLE, commit=True, may_skip=True)
        elif self._schedule.names:
            self._save(step, State.EMPTY, commit=False)  # no run resumes from a named checkpoint, so it needs no parts
        self._schedule.has_named = False
        if plan is None:
            return
        self._peers.note_done(step)
        place = self._here(step)
        if plan.holders:
            commit = due in (Due.COMMIT, Due.PAUSE) or self._schedule.is_requested
            self._contribute(place, plan.holders, State.WHOLE, commit, is_routine=not plan.waits)
        if self._rank != 0 and self._schedule.expects_commit(step):
            self._schedule.note_commit(step)
        if plan.pauses:
            self._wait_for_parts(math.inf)
            self._pause(step, says_so=due is Due.PAUSE)

    def at_loop_end(self, step: int) -> None:
        place = self._end_loop("end of loop", step)
        # Under `ddpjob.init` all ranks wait for rank 0 here anyway, which may still be evaluating.
        self._compare(place, SAVE_SECONDS if self._replicas.must_be_equal else _PARTS_SECONDS)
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
        """An exception on one rank comes this way too, so this waits only if it must. It can raise nothing."""
        place = self._end_loop("break", step)
        if self.failure is None:
            self._offer(place)
        if self._replicas.must_be_equal and (self._schedule.has_requests or self._held):
            self._replicas.wait(_PARTS_SECONDS)
        if self.failure is not None:
            return
        self._replicas.act_on_the_rest()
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
        """The script may have changed rank 0's model since the loop, so the comparison at the loop's end counts."""
        handles_exception = sys.exc_info()[0] is not None
        if self._replicas.must_be_equal:
            self._replicas.wait(_PARTS_SECONDS if handles_exception else _REQUEST_SECONDS)
        if self.failure is not None and handles_exception:  # which may have stopped the ranks at different lines
            self._schedule.take_names()
            self._writer.log.warning("save() does nothing here, since the replicas are not equal")
            return
        self._replicas.act()
        self._give_up_held(step)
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
            self.settle()
        else:
            self._take_open_set()
        self._end_marks()
        self._peers.flush(_PARTS_SECONDS if is_clean else 1.0)
        super().close(is_clean and self.failure is None)

    def hang_up(self) -> None:
        self._end_marks()
        self._peers.hang_up()

    def settle(self) -> None:
        if self._rank == 0:
            seconds = _REQUEST_SECONDS if self._schedule.is_requested or self._held else _PARTS_SECONDS
            with self._keeper.counters.busy(seconds):
                self._replicas.wait(seconds)
        if self._held and self.failure is None:
            self._give_up_held(sys.maxsize)
        self._settle_open_set(SAVE_SECONDS if self._left_behind is not None else _PARTS_SECONDS)

    @property
    def _rank_0_suffices(self) -> bool:
        """DDP is about to replace the other ranks' own state with rank 0's."""
        return all(getattr(item, "follow_rank_0", False) for item in self.own.values())

    @property
    def _owes_checkpoint(self) -> bool:
        """A resume from this step would never write it."""
        is_open = (waiting := self._open) is not None and waiting.commits
        return is_open or bool(self._held) or self._schedule.has_requests or self._writer.rescued is not None

    def _end_marks(self) -> None:
        if self._rescuer is not None:
            self._rescuer.close()
        if self._marking is not None:
            self._marking.stop()

    def _ticket_for(self, place: Place) -> bytes | None:
        """The ranks of a node share a copy only where they are equal, and all at one safe point."""
        if place.kind != "step" or self._replicas.apart:
            return None
        return hashlib.blake2b(repr(place).encode(), key=self._name, digest_size=TICKET_BYTES).digest()

    def _plan_for(self, step: int, due: Due | None, is_first: bool = True) -> Plan | None:
        # A rank that expects rank 0 to commit stops for that, so that the commit is of this very step.
        expects_commit = self._schedule.expects_commit(step)
        waits = expects_commit or self._schedule.has_named or due in (Due.COMMIT, Due.PAUSE)
        if due is None and not waits and not self._first_holders:
            return self._peers.plan_for(step, None) if is_first else None
        holders = [self._rank] * (due is not None) + [0] * expects_commit + self._first_holders
        if not is_first:  # rank 0 is here alone
            self._peers.wish_ahead(Plan(step + 1, frozenset(holders), due is Due.PAUSE, waits))
            return None
        started = time.perf_counter()
        plan = self._peers.plan_for(step, Plan(step, frozenset(holders), due is Due.PAUSE, waits))
        self._agreeing_seconds += time.perf_counter() - started
        return plan

    def _offer(self, place: Place) -> float:
        """Returns the seconds that the digests have taken."""
        if self._writer.device.type == "cuda":
            torch.cuda.synchronize(self._writer.device)  # finishing the queued steps is training
        with self._stopwatch.snapshot(counts_as_stall=False):
            started = time.perf_counter()
            self._replicas.offer(place.moment)
            return time.perf_counter() - started

    def _compare(self, place: Place, wait_seconds: float) -> None:
        self._replicas.act()
        self._agreeing_seconds += self._offer(place)  # so the cadence pays for the check out of the snapshots' share
        if wait_seconds:
            with self._stopwatch.snapshot(counts_as_stall=False):
                self._replicas.wait(wait_seconds)
        self._replicas.act()

    def _give_up_held(self, step: int) -> None:
        """No verdict will come. The script gets the names that it has asked for, since no run resumes from those."""
        if self._held.release(step, only_names=True):
            self._writer.report_problem("a checkpoint was left out, since the ranks never met to compare their state")

    def _own_part(self, place: Place, holders: frozenset[int]) -> Part:
        return Part(place, holders, rank_part.pack(self.own) if self.own else b"", self._replicas.apart)

    def _contribute(
        self, place: Place, holders: frozenset[int], state: State | None, commit: bool, is_routine: bool = False
    ) -> Slot | None:
        """Sends this rank's part. A holder first copies the replicated state, unless `state` is None."""
        agreeing, self._agreeing_seconds, step = self._agreeing_seconds, 0.0, place.step
        ticket = self._ticket_for(place)
        if self._rank not in holders or state is None:
            self._peers.send(self._own_part(place, holders))
            if ticket and self._first_on_node in holders:
                with self._stopwatch.snapshot(counts_as_stall=False):
                    self._writer.help(ticket)
            return None
        commit |= self._settle_open_set(_PARTS_SECONDS) and state is State.WHOLE
        if commit:
            self._schedule.note_commit(step)
        is_routine &= not commit
        with self._stall(commit, place.kind == "step", agreeing) as can_commit:
            commit &= can_commit
            draft = self._writer.begin(step, state, commit, is_routine=is_routine, ticket=ticket)
            if ticket:
                self._writer.copier.end_order(ticket)
            self._open = draft and _Open(place, draft, commit)
            self._peers.send(self._own_part(place, holders))
            verdict = self._replicas.verdict_at(place.moment)
            if not self.own and verdict is not None and not verdict.differences:
                self._finish(CompleteSet(place, []))  # it needs no parts, so a crash in the next step cannot cost it
            if draft is not None and draft.slot is None:
                self._settle_open_set(SAVE_SECONDS if place.kind == "end of loop" else _PARTS_SECONDS)
        return draft and draft.slot

    def _hear(self, news: News) -> None:
        if news is None:
            self._replicas.cut_off()
        elif isinstance(news, Verdict):
            self._replicas.hear(news, self._release_held)
        else:
            self._finish(news)

    def _release_held(self, verdict: Verdict) -> None:
        if not self._replicas.vouches(verdict):
            return
        # A held copy has no ranks' parts. Inside a loop, a commit that has them can take its place.
        lacks_parts = bool(verdict.differences)
        if lacks_parts and verdict.moment.has_left and self._held:
            self._replicas.admit_unkept(verdict)
        if self._held.release(verdict.moment.step, only_names=lacks_parts and not verdict.moment.has_left):
            self._schedule.is_requested = True

    def _finish(self, news: CompleteSet | LostSet) -> None:
        with self._finished:
            if (waiting := self._open) is None or waiting.place != news.place:
                return
            try:
                if isinstance(news, CompleteSet):
                    self._publish(waiting, news)
                elif waiting.commits and news.place.kind != "step":  # after a step, a rank's crash is the usual cause
                    self._say_lost(waiting)
            except OSError as error:
                self._writer.report_problem(f"the ranks' state of step {news.place.step} cannot be kept: {error}")
            self._open = None
            self._finished.notify_all()

    def _publish(self, waiting: _Open, whole: CompleteSet) -> None:
        verdict = self._replicas.verdict_at(whole.place.moment)
        if verdict is None or verdict.outcome is not Outcome.COMPARED or self.failure is not None:
            return
        if any(each.key not in whole.apart for each in verdict.differences):
            if whole.place.kind == "step":  # the next set will have each rank's own
                self._schedule.is_requested |= waiting.commits and self._rank == 0
                return
            self._replicas.admit_unkept(verdict)
        waiting.draft.finish(whole.parts if all(whole.parts) else [])

    def _say_lost(self, lost: _Open) -> None:
        self._writer.report_problem(lost_step(lost.place.step))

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
        if self._schedule.names and step > self._held.vouched_step:
            self._save(step, State.EMPTY, commit=False)
        elif names := self._schedule.take_names():
            with self._stopwatch.snapshot():
                self._writer.write_named(step, names)

    def _save(self, step: int, state: State, commit: bool, may_skip: bool = False) -> Slot | None:
        """This rank alone. It may need the slot that waits for parts."""
        self._settle_open_set(_PARTS_SECONDS)
        if step <= self._held.vouched_step:
            return super()._save(step, state, commit, may_skip)
        names = self._schedule.take_names()
        if commit:
            self._schedule.note_commit(step)
        with self._stall(commit or bool(names), may_skip and not names) as can_commit:
            if (copy := self._writer.hold(step, state, commit and can_commit, names)) is not None:
                self._held.add(step, copy)
        return None

    def _parts_at_hand(self) -> list[bytes]:
        return []
