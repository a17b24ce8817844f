"""The loops behind `run.epochs` and `run.steps`.

They hand out epochs and batches, seed each step, and advance the cursor, which is the run's position in its data.
Between two steps they tell the session that the state may be saved.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

import torch

from ddpjob.errors import Error
from ddpjob.frontends.loop import script_frames
from ddpjob.frontends.loop.data.loaders import TrainingLoader
from ddpjob.frontends.loop.data.plan import Share
from ddpjob.frontends.loop.notes import Notes
from ddpjob.frontends.loop.roles import Body, LoopSession

Item = TypeVar("Item")

_MAX_STEPS = 2**53
_LOOSE = "the loop takes its batches from an iterator that was made before it, which a resume would start again"


class Rounds(Generic[Item]):
    """Only the `for` holds the generator, so a `break` ends it even if a progress bar keeps this object."""

    def __init__(self, start: Callable[[], Iterator[Item]]) -> None:
        self._start = start
        self._by_hand: Iterator[Item] | None = None

    def __iter__(self) -> Iterator[Item]:
        return self._by_hand or self._start()

    def __next__(self) -> Item:
        self._by_hand = iter(self)
        return next(self._by_hand)


class _Pass(enum.Enum):
    """How far this epoch has read its training loader."""

    OPEN = enum.auto()
    # By a `break`, where a count of batches may differ from an undisturbed run's.
    CUT_SHORT = enum.auto()
    OVER = enum.auto()


class Loop:
    def __init__(
        self, session: LoopSession, body: Body, rank: int, seed: Callable[..., None], notes: Notes | None = None
    ) -> None:
        """`seed` sets the random state from a key."""
        self.running = False
        self.loops_begun = 0
        self._session = session
        self._cursor, self._counters = session.cursor, session.counters
        self._body = body
        self._rank = rank
        self._seed = seed
        self._notes = notes or Notes()
        self._epochs = 0
        # Batches that this loop has taken from an iterator which was made outside it.
        self._loose_batches = 0
        self._loader: TrainingLoader | None = None
        self._pass = _Pass.OPEN
        self._current_pass: object = None

    def epochs(self, count: int) -> Iterator[int]:
        cursor = self._cursor
        if not self._begin(lambda: cursor.epoch < count):
            return
        self._epochs = count
        with self._running(), contextlib.closing(self._notes.watch_draws()) as draws:
            while cursor.epoch < count:
                if not self._notes.is_on_way_back:
                    self._session.safe_point(self._body.has_used_gradients)
                self._seed("epoch", cursor.loop, cursor.epoch)
                first_step = cursor.step
                draws.before_epoch()
                yield cursor.epoch
                self._notes.arrive()
                draws.after_epoch()
                self._leave_step()
                if self._pass is _Pass.CUT_SHORT:
                    self._session.admit(
                        "a resumed or accumulating epoch was cut short. If that went by a count of batches, the run "
                        "now differs from an undisturbed one: count with run.step"
                    )
                if self._loader is None and cursor.step == first_step:  # an epoch without a loader is one step
                    self._refuse_loose_batches()
                    self._session.step_done()
                self._next_epoch()
                self._notes.at_top()

    def steps(self, loader: TrainingLoader, count: int) -> Iterator[Any]:
        cursor = self._cursor
        if not self._begin(lambda: cursor.step < cursor.loop_start + count):
            return
        self._counters.total_steps = min(cursor.loop_start + count, _MAX_STEPS)
        with self._running():
            while cursor.step < cursor.loop_start + count:
                yield from self._counted_pass(loader, until_step=cursor.loop_start + count)
                if self._pass is _Pass.OVER:
                    self._next_epoch()
                    self._notes.at_top()
                else:
                    self._notes.at_end()

    def follow(self, steps: Generator[tuple[int, int, int], None, None]) -> None:
        """A loop whose steps other processes do. `steps` gives the finished ones, their total and the epoch."""
        cursor, counters = self._cursor, self._counters
        if not self._begin(lambda: False):
            return
        with self._running(), contextlib.closing(steps):
            for done, total, cursor.epoch in steps:
                counters.total_steps, counters.epoch = total and cursor.loop_start + total, cursor.epoch
                if (new := cursor.loop_start + done - cursor.step) > 0:  # a restarted process repeats some
                    self._session.step_done(new)
                self._session.safe_point(without_step=bool(counters.pause_wanted))

    def training_pass(self, loader: TrainingLoader) -> Iterator[Any]:
        if not self.running or (self._pass is _Pass.OVER and loader is self._loader) or self._notes.is_only_a_look():
            return self._uncounted_pass(loader, is_loose=not self.running)
        if self._loader not in (None, loader):
            raise Error(
                "one epoch reads two training loaders, but a run has one position in its data. "
                "Prepare an evaluation loader with train=False, or combine the datasets."
            )
        if steps_left := loader.steps_left(self._epochs - self._cursor.epoch, self._cursor.position):
            self._counters.total_steps = min(self._cursor.step + steps_left, _MAX_STEPS)
        return self._counted_pass(loader)

    def _begin(self, has_more: Callable[[], bool]) -> bool:
        """False for a loop that an earlier attempt has finished and left behind."""
        if self.running:
            raise Error("run.epochs and run.steps cannot be nested. Use one after the other.")
        index = self.loops_begun
        self.loops_begun, self._loose_batches = index + 1, 0
        self._notes.before_loop()
        if index < self._cursor.loop:
            self._seed("end", index)  # the code up to the next loop draws what it drew before
            return False
        self._cursor.reach_loop(index)
        self._notes.begin_loop(has_more() and not self._session.stays_left)
        self._session.begin_loop()
        if self._session.stays_left:
            self._seed("end", index)
            return False
        if has_more():
            self._notes.at_top()
        return True

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.running = True
        try:
            yield
        except GeneratorExit:
            if not self._session.is_closed:
                self._leave_step()
                if has_next_epoch := self._pass is _Pass.OVER:
                    self._next_epoch()
                self._notes.at_break(has_next_epoch)
                self._session.leave_loop(script_frames.is_breaking())
                self._seed("end", self._cursor.loop)
            raise
        finally:
            self.running, self._pass = False, _Pass.OPEN
            self._loader = self._current_pass = None
        self._session.end_loop()
        self._seed("end", self._cursor.loop)

    def _counted_pass(self, loader: TrainingLoader, until_step: float = math.inf) -> Generator[Any, None, None]:
        cursor, session, body, why_accumulate = self._cursor, self._session, self._body, loader.why_accumulate
        self._leave_step()
        self._loader, self._current_pass = loader, (this_pass := object())
        first_step, counts_differently = cursor.step, cursor.position > 0 or loader.accumulates
        try:
            session.wait_for_data()
            key = cursor.seed, cursor.loop, cursor.epoch
            open_batches = functools.partial(loader.batches, key, cursor.epoch, cursor.position)
            for share, batch in self._notes.open_pass(loader, open_batches):
                session.work()
                if share.micro_batch == 0:
                    session.safe_point(body.has_used_gradients)
                    self._notes.after_safe_point()
                self._counters.note_progress()
                self._seed("step", cursor.step, self._rank, share.micro_batch)
                body.begin(share, why_accumulate)
                yield batch
                if self._current_pass is not this_pass:
                    raise Error(
                        "this iterator over the training loader is from an earlier pass. "
                        "To read on across epochs, use `for batch in run.steps(loader, n)`."
                    )
                self._end_micro_batch(share)
                if cursor.step >= until_step:
                    return
                session.wait_for_data()
        except GeneratorExit:
            if self._current_pass is this_pass and not session.is_closed:
                self._leave_step()
                if not cursor.position:
                    self._notes.was_only_a_look()
                if counts_differently and cursor.step > first_step and until_step == math.inf and self._rank == 0:
                    self._pass = _Pass.CUT_SHORT
                self._seed("passed", cursor.step, self._rank)
            raise
        session.work()
        if not cursor.position and (until_step < math.inf or not loader.may_be_empty):
            raise Error("the training loader gave no batch. Give it more data, a smaller batch, or drop_last=False.")
        self._pass = _Pass.OVER
        self._seed("passed", cursor.step, self._rank)

    def _uncounted_pass(self, loader: TrainingLoader, is_loose: bool) -> Iterator[Any]:
        """For a look at a batch, or a second pass in one epoch."""
        cursor = self._cursor
        for index, (_, batch) in enumerate(loader.batches((cursor.seed, cursor.loop, cursor.epoch), cursor.epoch, 0)):
            if index == 1 and not self.loops_begun:
                self._session.log.warning(
                    "batches read outside run.epochs and run.steps are no steps, and nothing is saved"
                )
            if is_loose and self.running:
                self._loose_batches += 1
                if self._body.share is not None and torch.is_grad_enabled():
                    self._session.admit(f"{_LOOSE}. Combine the datasets in one loader")
            self._counters.note_progress()
            yield batch

    def _refuse_loose_batches(self) -> None:
        if self._loose_batches > 1:
            raise Error(f"{_LOOSE}. Use `for batch in run.steps(loader, n)`, which reads on across epochs.")

    def _end_micro_batch(self, share: Share) -> None:
        self._body.end()
        self._counters.samples_done += share.samples
        if share.is_last:
            self._cursor.position = share.step_end
            self._session.step_done()

    def _leave_step(self) -> None:
        """The script has stopped asking for batches. The step counts if its work was done."""
        if (share := self._body.share) is None:
            return
        if self._body.has_trained:
            self._end_micro_batch(share)
        else:
            self._body.abandon()
            self._session.discard_report()

    def _next_epoch(self) -> None:
        self._cursor.next_epoch()
        self._counters.epoch = self._cursor.epoch
        self._loader, self._current_pass, self._pass = None, None, _Pass.OPEN
