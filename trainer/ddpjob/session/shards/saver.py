"""Takes the snapshots and checkpoints of sharded state. Every rank saves its share, and all do so at the same step."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.session.replicas import Owner
from ddpjob.session.saver import Saver, lost_step
from ddpjob.session.schedule import Due, Schedule
from ddpjob.session.shards import shared_folder
from ddpjob.session.shards.meetings import Meetings
from ddpjob.session.shards.snapshots import Snapshots
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.session.writer import SAVE_SECONDS, Writer
from ddpjob.snapshots.relay import Place, Plan
from ddpjob.snapshots.slots import Slot, State
from ddpjob.state import dtensors
from ddpjob.state.keys import Kind
from ddpjob.wire.settings import JobSettings

# How long rank 0 waits for the others at a call that all must make. They wait for it without a limit, since it may
# have work of its own to do first.
CALL_SECONDS = 60.0
_SAVES = frozenset([0])


class ShardSaver(Saver):
    def __init__(
        self,
        session: Owner,
        schedule: Schedule,
        writer: Writer,
        stopwatch: Stopwatch,
        settings: JobSettings,
        kept_slot: int | None,
        rest: Callable[[], dict[str, Any]],
    ) -> None:
        """Collective. See `Snapshots` for the last two."""
        group = session.group
        super().__init__(group.rank, session.registry.own, schedule, writer, stopwatch)
        self._session = session
        self._keeper.use_rank_slots(group.local_rank)
        schedule.takes_names = True
        self._meetings = Meetings(group)
        self._snapshots = Snapshots(session, writer, settings.attempt, kept_slot, rest, self._exchange)
        self._wants_first = self._keeper.outlives_worker
        # The snapshot from a `break`, and whether the script had asked for a checkpoint before it.
        self._left_behind: Slot | None = None
        self._is_last_requested = False
        self._has_broken = False
        self._failure: str | None = None
        self._is_mirrored = self._keeper.volume.store.is_mirrored
        if not self._is_mirrored and (problem := shared_folder.problem(group, self._keeper.volume.store.folder.parent)):
            self._complain(problem)

    def is_due(self, step: int) -> bool:
        return self._plan_for(step, is_first=True) is not None or bool(self._schedule.names)

    def at_safe_point(self, step: int, is_first: bool) -> None:
        plan, self._wants_first = self._plan_for(step, is_first), self._wants_first and not is_first
        self.write_named(step, self._schedule.take_names())
        if plan is None:
            return
        if any(map(dtensors.holds_back_gradients, self._models())):  # no snapshot has those, so a later step is saved
            self.pass_safe_point(step)
            return
        self._meetings.peers.note_done(step)
        is_saved = self._take(self._here(step), State.WHOLE, commit=plan.waits, may_skip=not plan.pauses)
        if is_saved is False:
            self._schedule.cadence.note_skip(time.monotonic())
        if plan.pauses and is_saved is not None:
            self._wait_for_copy()
            self._meetings.meet(self._here(step), "pause")  # the first rank to say so gets all of them killed
            self._pause(step)

    def pass_safe_point(self, step: int) -> None:
        if self._meetings.peers.plan_for(step, None) is not None:
            self._meetings.peers.note_done(step)
            self._meetings.stay_away(self._here(step))
            for model in self._models():  # the others do so as they look at their state, and will gather it again
                dtensors.reshard(model)

    def at_loop_end(self, step: int) -> None:
        self.write_named(step, self._schedule.take_names())
        self._left_behind, self._has_broken, commit = None, False, step > self._schedule.committed_step
        if self._take(self._end_loop("end of loop", step), State.WHOLE if commit else None, commit) is None:
            self._say_lost(step)
        else:
            self._wait_until_stored(step)

    def after_leaving_loop(self, step: int) -> None:
        """It can raise nothing. Only a clean exit or a request makes this snapshot a checkpoint."""
        self._has_broken = True
        try:
            self.write_named(step, self._schedule.take_names())
            if self._take(self._end_loop("break", step), State.PROVISIONAL, commit=False) is None:
                self._say_lost(step)
        except Error as error:
            self._failure = str(error)

    def after_abandoning_loop(self) -> None:
        super().after_abandoning_loop()
        self._schedule.take_names()
        self._meetings.stay_away(self._end_loop("break", self._session.cursor.step))
        self._left_behind, self._has_broken = None, False

    def outside_loop(self, step: int) -> None:
        self.write_named(step, self._schedule.take_names())
        if not self._schedule.has_asked or step <= self._schedule.committed_step:
            return
        if not self._has_broken:
            if self._rank == 0:
                self._writer.log.warning("save() does nothing here, since an exception has ended the loop. Give a name")
            return
        if all(self.meet_for("save()", self._left_behind is not None)):
            self.commit_left_behind()
        else:  # no slot had room for it
            self._take(self._here(step), State.WHOLE, commit=True)
            self._wait_until_stored(step)
        self._schedule.note_commit(step)

    def commit_left_behind(self) -> None:
        self._keeper.commit_provisional()
        if self._left_behind is not None:
            self._left_behind = None
            self._wait_until_stored(self._session.cursor.step)

    def write_named(self, step: int, names: Sequence[str]) -> None:
        """Returns when the checkpoints are whole."""
        for name in names:
            with self._stopwatch.snapshot(), torch.no_grad():
                own, word = self._snapshots.look(thorough=True)
                captured = self._snapshots.capture(own, self.meet_for(f"save({name!r})", word), step)
                if captured is not None:
                    self._snapshots.write_named(captured, step, name)
                    self._wait_for_all(step)

    def meet_for(self, call: str, word: Any = None) -> list[Any]:
        place = self._here(self._session.cursor.step)
        words = self._meetings.meet(place, call, word, None if self._rank else CALL_SECONDS)
        if words is None and self._meetings.has_lost_a_rank:
            raise ConnectionResetError(f"Connection closed by peer: a rank has ended before {call}")
        if words is None:
            raise Error(
                f"rank {self._rank} has called {call} at step {place.step}, and not all other ranks have. With sharded "
                "state each rank has only a part of the model, so make that call on every rank, and decide on it by a "
                "value that is the same on all of them."
            )
        return words

    @property
    def failure(self) -> str | None:
        return self._failure

    def hang_up(self) -> None:
        self._meetings.peers.hang_up()

    def close(self, is_clean: bool) -> None:
        self._meetings.peers.flush(1.0)
        self._keeper.close(commits_provisional=is_clean and self._is_last_requested)

    def _exchange(self, value: Any) -> list[Any]:
        """Of what may be large. A script may destroy its process group before it returns from its loop."""
        return self._session.group.exchange(value) if dist.is_initialized() else self.meet_for("a save", value)

    def _models(self) -> list[torch.nn.Module]:
        return [item for key, item in self._session.registry.objects.items() if key.kind is Kind.MODEL]

    def _plan_for(self, step: int, is_first: bool) -> Plan | None:
        due, peers = self._schedule.due(step), self._meetings.peers
        commits = due in (Due.COMMIT, Due.PAUSE) or self._schedule.expects_commit(step)
        wish = Plan(step, _SAVES, due is Due.PAUSE, commits) if due or commits or self._wants_first else None
        if is_first:
            return peers.plan_for(step, wish)
        if wish is not None:  # the other ranks may not be here
            peers.wish_ahead(Plan(step + 1, _SAVES, wish.pauses, wish.waits))
        return None

    def _take(self, place: Place, state: State | None, commit: bool, may_skip: bool = False) -> bool | None:
        """Whether the state was saved, or None if not all ranks have come. Without `state` they only meet."""
        must_save, step = commit or not may_skip, place.step
        with self._stall(must_save, may_skip) as can_commit, torch.no_grad():
            if must_save:
                self._wait_for_copy()
            is_behind = not can_commit or (commit and self._keeper.volume.store.has_unsent())
            own, word = self._snapshots.look(commit, is_behind, self._schedule.has_asked)
            if (words := self._meetings.meet(place, "snapshot", word)) is None:
                return None
            if commit:
                self._schedule.note_commit(step)
            self._is_last_requested = place.kind == "break" and any(each.wants_commit for each in words)
            index = self._snapshots.free_index(words)
            if state is None or index is None or (captured := self._snapshots.capture(own, words, step)) is None:
                return False
            if not must_save and any(each.lacks_slots for each in words):
                self._snapshots.allocate_beside(captured)
                return False
            commit &= not (may_skip and any(each.is_behind for each in words))
            if self._writer.slots is None and state is State.PROVISIONAL:
                commit = self._is_last_requested
            slot = self._snapshots.store(captured, step, index, state, commit)
            self._left_behind = slot if state is State.PROVISIONAL else None
            return True

    def _wait_for_copy(self) -> None:
        """The agent gives a copy up once the other node stops taking it."""
        with self._keeper.counters.busy(SAVE_SECONDS):
            while any(slot.pinned_for_copy for slot in self._keeper.slots):
                time.sleep(0.001)

    def _wait_until_stored(self, step: int) -> None:
        """So that the script can load the checkpoint next, on any rank."""
        with self._stopwatch.snapshot(counts_as_stall=False):
            self._keeper.wait_for_commits()
            is_expected = self._wait_for_all(step) and not self._is_mirrored and not self._writer.is_refusing
        if is_expected and self._rank == 0 and step > 0 and (self._keeper.volume.store.newest_step() or 0) < step:
            self._complain(
                f"step {step} has no checkpoint, since not every node could write its shards. See their logs"
            )

    def _wait_for_all(self, step: int) -> bool:
        with self._keeper.counters.busy(SAVE_SECONDS):
            while self._keeper.volume.store.has_unsent():
                time.sleep(0.05)
            return self._meetings.meet(self._here(step), "stored") is not None

    def _say_lost(self, step: int) -> None:
        if not self._meetings.has_lost_a_rank:
            self._complain(lost_step(step))

    def _complain(self, problem: str) -> None:
        if self._rank == 0:
            self._writer.report_problem(problem)
