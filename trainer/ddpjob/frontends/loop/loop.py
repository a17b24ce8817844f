"""Counts steps, moves the cursor, and finds the moments between two steps at which the state may be saved."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

import torch

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.loaders import EvaluationLoader, TrainingLoader
from ddpjob.frontends.loop.data.plan import Share
from ddpjob.frontends.loop.models import Mode
from ddpjob.frontends.loop.stepper import Stepper
from ddpjob.session.group import Group
from ddpjob.session.keeper import Host
from ddpjob.session.registry import Registry
from ddpjob.session.reports import Reports
from ddpjob.session.saver import Saver
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.state import weights
from ddpjob.state.capture import Cursor
from ddpjob.wire.board import Part

Item = TypeVar("Item")

_MAX_STEPS = 2**53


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


class Loop:
    def __init__(
        self,
        group: Group,
        host: Host,
        cursor: Cursor,
        registry: Registry,
        saver: Saver,
        stepper: Stepper,
        mode: Mode,
        reports: Reports,
        stopwatch: Stopwatch,
        log: logging.Logger,
    ) -> None:
        self.running = False
        self.closed = False
        self._group = group
        self._host = host
        self._cursor = cursor
        self._registry = registry
        self._saver = saver
        self._stepper = stepper
        self._mode = mode
        self._reports = reports
        self._stopwatch = stopwatch
        self._log = log
        self._loops_begun = self._epochs = 0
        self._loader: TrainingLoader | None = None
        self._pass_is_over = self._left_a_pass_early = False
        self._current_pass: object = None
        # A step is finished, but code that belongs to it may still run.
        self._step_is_pending = False

    @property
    def has_skipped_a_loop(self) -> bool:
        """The script is at a point that an earlier attempt has left behind."""
        return self._registry.is_resuming and self._loops_begun > 0

    def epochs(self, count: int) -> Iterator[int]:
        cursor = self._cursor
        if not self._begin():
            return
        self._epochs = count
        with self._running():
            while cursor.epoch < count:
                self._between_steps()
                self._seed("epoch", cursor.loop, cursor.epoch)
                yield cursor.epoch
                self._leave_step()
                if self._left_a_pass_early:
                    self._left_a_pass_early = False
                    self._log.warning(
                        "a resumed or accumulating epoch was cut short. If that went by a count of batches, the run "
                        "now differs from an undisturbed one: count with run.step"
                    )
                if self._loader is None:  # an epoch without a loader is one step
                    self._finish_step(0)
                self._next_epoch()

    def steps(self, loader: TrainingLoader, count: int) -> Iterator[Any]:
        cursor = self._cursor
        if not self._begin():
            return
        self._host.board.total_steps = min(cursor.loop_start + count, _MAX_STEPS)
        with self._running():
            while cursor.step < cursor.loop_start + count:
                yield from self._counted_pass(loader, until_step=cursor.loop_start + count)
                if self._pass_is_over:
                    self._next_epoch()

    def follow(self, steps: Generator[tuple[int, int, int], None, None]) -> None:
        """A loop whose steps other processes do. `steps` gives the finished ones, their total and the epoch."""
        cursor, board = self._cursor, self._host.board
        if not self._begin():
            return
        with self._running(), contextlib.closing(steps):
            for done, total, cursor.epoch in steps:
                board.total_steps, board.epoch = total and cursor.loop_start + total, cursor.epoch
                if (new := cursor.loop_start + done - cursor.step) > 0:  # a restarted process repeats some
                    self._finish_step(0, new)
                self._step_is_pending |= bool(board.pause_wanted)
                self._between_steps()

    def training_pass(self, loader: TrainingLoader) -> Iterator[Any]:
        if not self.running or (self._pass_is_over and loader is self._loader):
            return self._uncounted_pass(loader)
        if self._loader not in (None, loader):
            raise Error(
                "one epoch reads two training loaders, but a run has one position in its data. "
                "Prepare an evaluation loader with train=False, or combine the datasets."
            )
        if steps_left := loader.steps_left(self._epochs - self._cursor.epoch, self._cursor.position):
            self._host.board.total_steps = min(self._cursor.step + steps_left, _MAX_STEPS)
        return self._counted_pass(loader)

    def evaluation_pass(self, loader: EvaluationLoader) -> Iterator[Any]:
        with torch.no_grad():
            for model in self._stepper.models:  # only rank 0's batch-norm statistics are the job's
                for buffer in model.buffers() if getattr(model, "broadcast_buffers", False) else ():
                    self._group.broadcast(buffer.data, 0)
        try:
            for share, batch in loader.batches(self._cursor.seed):
                self._host.board.note_progress()
                self._stopwatch.work()
                self._seed("evaluation", self._cursor.step, share.start)
                self._mode.evaluating = True
                yield batch
        finally:
            self._mode.evaluating = False
        self._seed("evaluated", self._cursor.step, self._group.rank)

    def _begin(self) -> bool:
        """False for a loop that an earlier attempt has finished and left behind."""
        if self.running:
            raise Error("run.epochs and run.steps cannot be nested. Use one after the other.")
        index, cursor = self._loops_begun, self._cursor
        self._loops_begun += 1
        if index < cursor.loop:
            self._seed("end", index)  # the code up to the next loop draws what it drew before
            return False
        if self._registry.is_resuming:  # an earlier attempt has reported all this, at the step of that time
            self._reports.discard_row()
        self._reports.end_step(cursor.step)
        self._registry.finish_resume()
        cursor.reach_loop(index)
        board = self._host.board
        board.step, board.passed_step, board.epoch, board.total_steps = cursor.step, cursor.step, cursor.epoch, 0
        self._stopwatch.begin_loop(cursor.step)
        board.can_pause = 1
        self._host.board.note_progress()
        return True

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.running = True
        try:
            yield
        except GeneratorExit:
            if not self.closed:
                self._leave_step()
                if self._pass_is_over:
                    self._next_epoch()
                self._reports.end_step(self._cursor.step)
                self._save_after_leaving()
                self._seed("end", self._cursor.loop)
            raise
        finally:
            self.running = self._pass_is_over = self._step_is_pending = False
            self._loader = self._current_pass = None
        self._reports.end_step(self._cursor.step)
        self._reports.flush()
        self._group.main_first(f"loop {self._cursor.loop}", lambda: self._saver.save_and_wait(at_loop_end=True))
        self._host.board.passed_step = self._cursor.step
        self._seed("end", self._cursor.loop)

    def _save_after_leaving(self) -> None:
        wait = functools.partial(self._group.main_first, f"left {self._cursor.loop}", self._saver.loop_was_left)
        if self._group.is_main:
            wait()
        else:  # not here, since an exception on this rank alone comes this way too
            weights.before_loading[:] = [wait]

    def _counted_pass(self, loader: TrainingLoader, until_step: float = math.inf) -> Generator[Any, None, None]:
        cursor, stepper, why_accumulate = self._cursor, self._stepper, loader.why_accumulate
        self._leave_step()
        self._loader, self._current_pass = loader, (this_pass := object())
        first_step, counts_differently = cursor.step, cursor.position > 0 or loader.accumulates
        try:
            self._stopwatch.switch(Part.DATA)
            for share, batch in loader.batches((cursor.seed, cursor.loop, cursor.epoch), cursor.epoch, cursor.position):
                self._stopwatch.work()
                if share.micro_batch == 0:
                    self._between_steps()
                self._host.board.note_progress()
                self._seed("step", cursor.step, self._group.rank, share.micro_batch)
                stepper.begin(share, why_accumulate)
                yield batch
                if self._current_pass is not this_pass:
                    raise Error(
                        "this iterator over the training loader is from an earlier pass. "
                        "To read on across epochs, use `for batch in run.steps(loader, n)`."
                    )
                self._end_micro_batch(share)
                if cursor.step >= until_step:
                    return
                self._stopwatch.switch(Part.DATA)
        except GeneratorExit:
            if self._current_pass is this_pass and not self.closed:
                self._leave_step()
                if counts_differently and cursor.step > first_step and until_step == math.inf and self._group.is_main:
                    self._left_a_pass_early = True
                self._seed("passed", cursor.step, self._group.rank)
            raise
        self._stopwatch.work()
        if not cursor.position:
            raise Error("the training loader gave no batch. Give it more data, a smaller batch, or drop_last=False.")
        self._pass_is_over = True
        self._seed("passed", cursor.step, self._group.rank)

    def _uncounted_pass(self, loader: TrainingLoader) -> Iterator[Any]:
        """For a look at a batch, or a second pass in one epoch."""
        cursor = self._cursor
        for index, (_, batch) in enumerate(loader.batches((cursor.seed, cursor.loop, cursor.epoch), cursor.epoch, 0)):
            if index == 1 and not self._loops_begun:
                self._log.warning("batches read outside run.epochs and run.steps are no steps, and nothing is saved")
            self._host.board.note_progress()
            yield batch

    def _end_micro_batch(self, share: Share) -> None:
        self._stepper.end()
        self._host.board.samples_done += share.samples
        if share.is_last:
            self._finish_step(share.step_end)

    def _leave_step(self) -> None:
        """The script has stopped asking for batches. The step counts if its work was done."""
        if (share := self._stepper.share) is None:
            return
        if self._stepper.has_trained:
            self._end_micro_batch(share)
        else:
            self._stepper.abandon()
            self._reports.discard_row()

    def _finish_step(self, position: int, count: int = 1) -> None:
        board = self._host.board
        self._cursor.step += count
        self._cursor.position, self._step_is_pending = position, True
        board.step = self._cursor.step
        self._stopwatch.end_step()
        board.steps_done += count
        self._host.board.note_progress()

    def _next_epoch(self) -> None:
        self._cursor.next_epoch()
        self._host.board.epoch = self._cursor.epoch
        self._loader, self._current_pass, self._pass_is_over = None, None, False

    def _between_steps(self) -> None:
        if self._step_is_pending or self._saver.has_requests:
            self._step_is_pending = False
            self._reports.end_step(self._cursor.step)
            if not self._stepper.holds_unused_gradients():
                self._saver.between_steps()
            self._host.board.passed_step = self._cursor.step

    def _seed(self, *key: int | str) -> None:
        seeds.seed_all(self._group.devices, self._cursor.seed, *key)
