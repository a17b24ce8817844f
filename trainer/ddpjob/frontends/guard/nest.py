"""Tracks the guarded loops that are open, one inside the other, and decides where the state may be saved.

Such a place is a safe point. A loop has one just after it has fetched an item, if an optimizer stepped during the item
before. Because the fetch comes first, a resume always runs the loop's body at least once. That matters, since the code
after the loop may read variables that the body sets.
"""

import gc
import os
from typing import Any, ClassVar

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddpjob.errors import Error
from ddpjob.frontends.guard import census, counting, frames, wrappers
from ddpjob.frontends.guard.checks import FIRST_SAFE_POINTS, Checks
from ddpjob.frontends.guard.loops import Item, Loop, Siblings, Stage
from ddpjob.frontends.guard.notes import Note, Notes
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.guard.place import Place
from ddpjob.frontends.guard.skips import Skips
from ddpjob.frontends.guard.steps import ModelWatch, Steps
from ddpjob.frontends.guard.variables import Variables
from ddpjob.frontends.guard.way_back import WayBack
from ddpjob.frontends.rewind import feeds
from ddpjob.frontends.rewind.gradients import Gradients
from ddpjob.frontends.rewind.loaders import Loaders, is_loader, length_of
from ddpjob.frontends.rewind.passes import Pass
from ddpjob.session.session import Session
from ddpjob.state.weights import parameters_of

_MAX_STEPS = 2**53


class Nest:
    # Of the script's last run.
    _earlier_loaders: ClassVar[Loaders | None] = None

    def __init__(self, session: Session, protected: Protected) -> None:
        self.open: list[Loop] = []
        self._session = session
        self._cursor = session.cursor
        self._protected = protected
        self._loaders = Loaders(self._before_batch, self._where)
        self._gradients = Gradients(protected.optimizers)
        self._steps = Steps(protected, self._after_step)
        self._watch = ModelWatch(protected)
        self._checks = Checks(session, protected)
        self._skips = Skips(session)
        self.notes = Notes(protected, self._loaders, session)
        self.place = Place(session, protected, self._gradients)
        # Until a restarted script is back where it was.
        self.way_back: WayBack | None = None
        # The step at which the last loop has ended, unless an exception has ended it.
        self.end_step: int | None = None
        self._top: Siblings | None = None
        self._first_lengths: dict[str, int | None] = {}
        self._fetching: Loop | None = None
        self._safe_step = self._cursor.step
        self._stepped_last: set[int] = set()
        self._pid = os.getpid()
        if Nest._earlier_loaders is not None:
            self._loaders.carry_on_from(Nest._earlier_loaders)
        session.has_open_loop = lambda: any(not loop.is_unread for loop in self.open)
        session.at_end.callback(self._let_go)

    def begin(self, source: Any, site: str) -> Loop:
        if self.open and self.open[-1].is_unread:  # it is not around this loop, and may never be read
            unread = self.open.pop()
            unread.stage = Stage.UNREAD
            unread.feed.close()
        top, parent = self._top or self._prepare(), self.open[-1] if self.open else None
        if parent is not None:
            parent.model_has_run |= self._watch.stop()
            parent.has_children, parent.children = True, parent.children or Siblings()
        siblings = (parent and parent.children) or top
        can_be_found = parent is None or (parent.can_be_found and parent.item is not None and not parent.model_has_run)
        loop = Loop(siblings.name_next(site), siblings, feeds.feed_for(source), can_be_found)
        loop.first_step = loop.step_at_item = self._cursor.step
        loop.counted_from = 0, loop.first_step
        loop.first_value = source.start if isinstance(source, range) else None
        if self.way_back is not None and self.way_back.depth == len(self.open):
            self.way_back.recognize(loop)
        if loop.stage is Stage.SKIPPED:
            return loop
        self.open.append(loop)
        if loop.stage is Stage.OPEN:
            loop.start = self._note_for(loop)
            try:
                loop.feed.open()
            except BaseException:
                self.open.pop()
                raise
            self._watch.start()  # until its first item, the script is still above this loop
        return loop

    def advance(self, loop: Loop, iterator: object) -> Any:
        """The loop's next item. `iterator` is what the script holds."""
        if not self.open or self.open[-1] is not loop:
            self._return_to(loop)
        if loop.index < 0:
            self._before_first_item(loop, iterator)
        if self.way_back is not None and len(self.open) <= self.way_back.depth + (loop.stage is Stage.SEEKING):
            return self._go_back(loop, self.way_back)
        session, step = self._session, self._cursor.step
        self._watch.stop()
        self._skips.end_item(loop)
        loop.model_has_run, loop.children = False, None
        self._stepped_last, self._steps.stepped = self._steps.stepped, set()
        is_safe = step > loop.step_at_item and step > self._safe_step and self._allows_safe_point(loop)
        saves = is_safe and session.wants_state()
        takes_notes = saves or loop.may_hold_training_loop
        before, mark = (self._note_for(loop), loop.feed.mark()) if takes_notes else (None, None)
        value = self._fetch(loop)
        loop.index, loop.step_at_item, loop.item = loop.index + 1, step, None
        if takes_notes:
            fingerprint, state = feeds.fingerprint(value), loop.feed.state()
            after = self.notes.take(loop.read_variables())
            loop.item = Item(before=before, after=after, mark=mark, feed_state=state, fingerprint=fingerprint)
        if loop.has_training_children and len(self.open) == 1:
            session.counters.epoch = self._cursor.epoch = loop.index
        if is_safe:
            self._safe_point(loop, saves)
        if loop.index == 0 or loop.may_hold_training_loop:
            self._watch.start()
        else:
            loop.item = None
        return value

    def leave(self, loop: Loop, stage: Stage) -> None:
        """The script has let go of the loop's iterator."""
        if loop.is_open and not self._session.is_closed and os.getpid() == self._pid:
            self._return_to(loop)
            self._end(loop, stage)

    def leave_all(self) -> None:
        """At a clean exit. The script may have left a loop, and kept its iterator in a variable."""
        if self.open and self.way_back is None:
            self.leave(self.open[0], Stage.LEFT)

    def _let_go(self) -> None:
        """The script has called `protect` again."""
        self._steps.hook.remove()
        self._watch.stop()
        self._loaders.unhook()
        Nest._earlier_loaders = self._loaders
        if self.way_back is not None and self.way_back.was_training:
            raise self.way_back.lost()

    def _prepare(self) -> Siblings:
        """Before the first loop, when the script has made its wrappers and its loaders. Collective."""
        session, protected = self._session, self._protected
        if Nest._earlier_loaders is not None:
            Nest._earlier_loaders = None
            gc.collect()  # or the last run's loaders would take names in some attempts, and not in others
        self._checks.before_first_loop()
        names = {id(value): name for name, value in frames.script_variables().items()}
        loaders = self._loaders.name_all(census.find_all(is_loader), names)
        self._first_lengths = {key: length_of(loader) for key, loader in loaders.items()}
        if self.way_back is not None:
            self.way_back.check_lengths(self._first_lengths)
            self.place.lengths = {key: self._first_lengths.get(key) for key in self.way_back.stored["lengths"]}
        order = {id(each): index for index, each in enumerate(protected.parameters())}
        found = census.find_all(lambda kind: issubclass(kind, DistributedDataParallel))
        held = {each: sorted(order[key] for key in map(id, each.parameters()) if key in order) for each in found}
        protected.wrappers = sorted(filter(held.get, found), key=held.__getitem__)
        for wrapper in protected.wrappers:
            session.track_wrapper(wrapper)
            wrappers.look_after(wrapper, session, self._skips.note_gradient)
        trained = [each for each in parameters_of(protected.optimizers[0]) if each.requires_grad]
        if trained and session.group.size > 1:  # its gradient comes last, and then the rank waits for the others
            trained[0].register_post_accumulate_grad_hook(self._skips.note_gradient)
        if self.way_back is None:
            session.begin_loop()
        self._top = Siblings()
        return self._top

    def _before_first_item(self, loop: Loop, iterator: object) -> None:
        loop.readers, frame = counting.readers_of(iterator), frames.loop_frame()
        loop.variables = frame and Variables(self._protected, frame)
        if self._watch.stop() and len(self.open) > 1:
            self.open[-2].model_has_run, loop.can_be_found = True, False

    def _return_to(self, loop: Loop) -> None:
        if loop.stage is Stage.UNREAD:
            raise Error(
                f"another guarded loop has begun before the one in {loop.name.site} has given an item. Call guard in "
                "the for statement itself. To read two things side by side, write guard(zip(first, second))."
            )
        if loop.stage is Stage.OVERTAKEN:
            raise Error(
                f"the guarded loop in {loop.name.site} is read on after the loop around it has moved on. Guarded loops "
                "must lie inside one another. To read two things side by side, write guard(zip(first, second))."
            )
        if not loop.is_open:
            raise StopIteration
        while (inner := self.open[-1]) is not loop:  # the script has left it, and still holds its iterator
            self._end(inner, Stage.OVERTAKEN)

    def _go_back(self, loop: Loop, way_back: WayBack) -> Any:
        if loop.stage is not Stage.SEEKING:
            raise way_back.lost()
        self._fetching = loop
        try:
            value = way_back.find_item(loop)
        except StopIteration:
            self._arrive()
            self._end(loop, loop.stage)
            raise
        finally:
            self._fetching = None
        loop.has_training_children = self._session.is_resuming
        loop.counted_from = None if loop.has_training_children else (loop.index, loop.first_step)
        if not self._session.is_resuming:
            self._arrive()
            # A finished loop that has become longer has noted its end, and no item.
            loop.item = loop.item and Item(**{**loop.item, "fingerprint": feeds.fingerprint(value)})
        self._watch.start()
        return value

    def _arrive(self) -> None:
        self.way_back = None
        self._session.begin_loop()
        for loop in self.open:
            loop.has_trained = True

    def _note_for(self, loop: Loop) -> Note | None:
        return self.notes.take() if loop.feed.may_draw else None

    def _fetch(self, loop: Loop) -> Any:
        session = self._session
        session.counters.note_progress()
        if is_timed := loop.has_trained and loop.feed.may_draw:  # a range takes no time
            session.wait_for_data()
        self._fetching = loop
        try:
            return loop.feed.fetch(loop.index + 1)
        except StopIteration:
            self._end(loop, Stage.EXHAUSTED)
            raise
        finally:
            self._fetching = None
            if is_timed:
                session.work()

    def _allows_safe_point(self, loop: Loop) -> bool:
        if not loop.has_safe_points:
            loop.has_safe_points = True
            self._checks.at_first_safe_point(self.open)
            self.place.lengths |= {
                each.key: self._first_lengths[each.key] for each in loop.feed.passes if each.key in self._first_lengths
            }
            obstacles = [(not loop.can_be_found, any(each.model_has_run for each in self.open[:-1]))]
            if len(self.open) > 1:  # all ranks must have the same safe points, though only one may have run the model
                obstacles = self._session.group.exchange(obstacles[0])
            loop.can_be_found = not any(is_hidden for is_hidden, _ in obstacles)
            if any(has_run for _, has_run in obstacles):
                self._checks.warn(
                    f"the model runs above the loop in {loop.name.site}, and a resume would repeat that with later "
                    "weights. So the state is saved only between the items of the loop around it. If that code only "
                    "evaluates, move it below the inner loop, and a fault will cost less"
                )
        if not loop.can_be_found:
            self._session.end_report()
        return loop.can_be_found

    def _safe_point(self, loop: Loop, saves: bool) -> None:
        self._safe_step = self._cursor.step
        self._loaders.safe_points = self._steps.safe_points = count = self._steps.safe_points + 1
        if count <= FIRST_SAFE_POINTS:
            self._checks.at_early_safe_point(count, self._loaders)
        saves = self._gradients.at_safe_point(loop.name.site, self._stepped_last, saves) and saves
        if saves:
            self._checks.before_saving(self.open)
            self.place.loops = self.open.copy()
            if loop.counted_from is not None:
                self._session.counters.total_steps = self._estimate_total_steps(loop, *loop.counted_from)
        loop.counted_from = loop.counted_from or (loop.index, self._cursor.step)
        self._session.safe_point(lambda: saves)

    def _estimate_total_steps(self, loop: Loop, from_index: int, from_step: int) -> int:
        """0 where a loop has no length."""
        step, items = self._cursor.step, loop.index - from_index
        per_item, left = (step - from_step) / max(1, items), 0.0
        for each in reversed(self.open):
            if each.feed.length is None:
                return 0
            left += per_item * (each.feed.length - each.index - (each is not loop))
            per_item *= each.feed.length
        return min(_MAX_STEPS, step + round(left))

    def _end(self, loop: Loop, stage: Stage) -> None:
        if loop.has_trained and stage is not Stage.FAILED:
            self._skips.end_loop(self.open, stage is Stage.EXHAUSTED)
        self.open.pop()
        self._watch.stop()
        loop.stage, parent = stage, self.open[-1] if self.open else None
        loop.feed.close()
        if not loop.has_trained:
            if parent is not None:
                parent.model_has_run = True  # as in an evaluation
            return
        end = self.notes.take(loop.read_variables())
        loop.siblings.add_trained(loop.name, end)
        stepped, self._steps.stepped = self._steps.stepped or self._stepped_last, set()
        if parent is not None:
            parent.has_training_children, self._steps.stepped = True, stepped
            self._watch.start()
            return
        loop.index = max(loop.index, loop.feed.length or 0)
        loop.item = Item(before=None, after=end, mark=None, feed_state=None, fingerprint=0)
        self.place.loops = [loop]
        self._gradients.at_loop_end(stepped)
        self.end_step = None if stage is Stage.FAILED else self._cursor.step
        if stage is Stage.FAILED:  # a step may be half done, so the last safe point stays the place to resume
            self._session.abandon_loop()
        elif self._cursor.step > loop.first_step and stage is Stage.EXHAUSTED:
            self._session.counters.total_steps = self._cursor.step
            self._session.end_loop(all_wait=False)
        elif self._cursor.step > loop.first_step:
            self._session.leave_loop()

    def _after_step(self, optimizer: Optimizer, is_new: bool) -> None:
        self._gradients.after_step(optimizer)
        self._skips.after_step()
        if self.way_back is not None:
            if self.open or not self.way_back.stored["loops"][0]["siblings"]["trained"]:
                raise self.way_back.lost()
            return  # between two loops that are both behind us
        if not self.place.loops and (not self.open or self.open[0].is_unread):
            raise Error(
                "an optimizer has stepped outside every guarded loop, so nothing would be saved. Wrap the loops in "
                "what ddpjob.protect has returned: for epoch in guard(range(...)), and for batch in guard(loader)."
            )
        if self.open and not self.open[-1].has_trained:
            self._cursor.loop = len(self.open[0].siblings.trained)
            for loop in self.open:
                loop.has_trained = True
        if is_new:
            self._session.step_done()

    def _where(self) -> str | None:
        return None if self._top is None else str([(loop.name.turn, loop.index) for loop in self.open])

    def _before_batch(self, this: Pass) -> None:
        if this.reader is self._fetching and this.reader is not None:
            return
        self._session.counters.note_progress()
        if this.safe_points_before != self._steps.safe_points and (this.batches_given or self._fetching is None):
            raise Error(
                "an iterator over a DataLoader is read across the items of a guarded loop, and a resume could not "
                "find its place. Let guard read it: for batch in guard(loader), or guard(zip(range(steps), batches))."
            )
        if self._fetching is not None:
            this.reader = self._fetching
            self._fetching.feed.adopt(this)
