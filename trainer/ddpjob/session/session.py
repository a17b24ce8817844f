"""The `Session`, which saves and restores one run on behalf of any front end.

A front end tells it which objects make up the state, when a step is done, and where the safe points are: the moments
between two steps at which the state may be saved. The session decides when to save, finds the state to resume from, and
talks to the agent. It never seeds a generator, wraps a model or reorders data.
"""

import atexit
import contextlib
import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from torch.nn.parallel import DistributedDataParallel

from ddpjob.errors import Error
from ddpjob.session import going_back, mirrored, output, profiling, rescue, resume, runs
from ddpjob.session.agent_link import EXIT_SECONDS
from ddpjob.session.call_states import CallStates
from ddpjob.session.copier import Copier
from ddpjob.session.extras import Extras
from ddpjob.session.freezer import Freezer
from ddpjob.session.group import Group
from ddpjob.session.keeper import keeper_for
from ddpjob.session.lockstep import Lockstep
from ddpjob.session.registry import Registry
from ddpjob.session.reports import Reports
from ddpjob.session.saver import Saver
from ddpjob.session.schedule import Schedule
from ddpjob.session.set_saver import SetSaver
from ddpjob.session.shards.course import Course
from ddpjob.session.shards.saver import ShardSaver
from ddpjob.session.shards.stored import StoredShards
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.session.stored import Stored
from ddpjob.session.timeouts import Timeouts
from ddpjob.session.writer import SAVE_SECONDS, Writer
from ddpjob.state import buckets, randomness, replica_digests
from ddpjob.state.capture import FIRST_CALL, Capture, capture
from ddpjob.state.cursor import Cursor
from ddpjob.state.frozen import FrozenPart
from ddpjob.state.keys import Key, Kind
from ddpjob.storage.store import check_name
from ddpjob.storage.volume import Volume
from ddpjob.wire.counters import Part
from ddpjob.wire.last_words import LastWords
from ddpjob.wire.messages import Inexact, Recording
from ddpjob.wire.settings import JobSettings

# A line of metrics.jsonl reaches a bucket later than a volume, so a snapshot carries it along for longer.
_UNSENT_SECONDS = 60.0


def prepare_process(call: str | None = None) -> None:
    """Before a front end looks at its arguments: from here on, an Error is shown without our frames.

    A front end that names its `call` may follow an earlier run of the same call.
    """
    if (last := Session.active) is None:
        LastWords().speak_when_uncaught()
    elif last.call != call:
        raise Error(
            f"{last.call} was called before in this process. A script may start several runs, but all in the same way."
        )
    elif last.has_open_loop() or not last.was_used:
        state = "is still in its loop" if last.has_open_loop() else "has not trained yet"
        raise Error(
            f"{call} was called before in this process, and that run {state}. Keep what it returned, and use that. "
            "To train several models in turn, as in a k-fold, finish one run before starting the next."
        )


def exits_cleanly() -> bool:
    """For an `atexit` handler."""
    return not hasattr(sys, "last_value")


class Session:
    # The latest. A process has one at a time.
    active: ClassVar["Session | None"] = None

    def __init__(
        self,
        call: str,
        group: Group,
        settings: JobSettings,
        output_dir: str | os.PathLike[str] | None,
        start: Cursor,
        trackers: Sequence[str] = (),
    ) -> None:
        """Finds the state to resume from. Collective. `call` is the script's, and `start` is for a new run."""
        earlier = self._earlier = Session.active._end(group) if Session.active else runs.EarlierRuns()
        self.call = call
        self.group = group = group.for_run(len(earlier.folders) + 1)
        # The front end sets both: whether a loop is open, also one that does not train, and what to undo after the run.
        self.has_open_loop: Callable[[], bool] = lambda: False
        self.at_end = contextlib.ExitStack()
        self._has_left_loop = False
        self.is_closed = False
        self.is_in_loop = False
        self.lockstep = Lockstep(group)
        self._timeouts = Timeouts(group.store)
        self.course = Course()
        # Why a fault may change the result.
        self.inexact: str | None = None
        folders = group.decide(0, lambda: output.make_folder(output_dir or settings.output_dir, earlier))
        folders = mirrored.on_this_node(folders, group, settings)
        self.marks = mirrored.Marks(group, settings)
        # For the script's own files, and for this run's checkpoints, metrics and log.
        self.shared_dir: Path = folders[0]
        self.output_dir: Path = folders[1]
        self.log = output.make_log(group.rank, self.output_dir)
        if group.is_main and settings.output_dir is None:
            self.log.info("the output folder is %s", self.output_dir)
        elif group.is_main and not self.output_dir.is_relative_to(settings.output_dir or ""):
            self.log.warning("output_dir=%s is used, and not the job's own %s", self.output_dir, settings.output_dir)

        if settings.from_step is not None and not earlier.folders:
            group.decide(0, lambda: going_back.go_back_once(self.output_dir, settings, self.log))
        volume = Volume(mirrored.store_for(self.output_dir, settings), self.log.warning)
        keeper = keeper_for(call, group.rank, volume, earlier.steps)
        self.was_rescued = rescue.complete(group, keeper, self.log)
        stored = resume.find(group, keeper, self.log)
        self.cursor = stored.cursor if stored else start
        # How many ranks had a part in the stored state, or 0.
        self.stored_workers = stored.workers if stored else 0
        if stored and stored.call != call:
            raise Error(
                f"{stored.origin} was written under {stored.call}, which keeps its place in the data in another way. "
                "Use another output folder, with checkpoint.initFrom if you want to start from its weights."
            )
        if stored:
            self.log.info("resuming at step %d from %s", self.cursor.step, stored.origin)
        self.counters = keeper.counters
        self.extras = Extras(group.size, settings.attempt > 1, self.log if group.is_main else None, self.admit)
        self.registry = Registry(self.cursor, stored, self.log, extras=self.extras)
        self.stopwatch = Stopwatch(self.counters, group.device, settings.furthest_step - earlier.steps)
        self._keeper = keeper
        self.calls = CallStates(group, keeper, self.log)
        self._reports = Reports(keeper, group.device, group.rank in (0, group.local_size), self.log)
        if settings.output_uri is not None:
            self._reports.unwritten_seconds = _UNSENT_SECONDS
        if group.is_main:
            folder, lines = str(self.output_dir), stored.lines if stored else ""
            recording = Recording(folder, self.cursor.step, lines, list(trackers), sys.executable, dict(os.environ))
            self._reports.pipe = keeper.record(recording)
        self._schedule = Schedule(group, keeper, settings, self.cursor.step)
        copier = Copier(group, keeper.board, lambda: replica_digests.steady_tensors(self.registry.objects), self.log)
        self._writer = Writer(keeper, group.device, settings.attempt, self._capture, copier, self.log)
        self._freezer = Freezer(volume.store.frozen, self._writer.report_problem, self.admit)
        self._settings = settings
        self._kept_slot = stored.slot_index if isinstance(stored, StoredShards) else None
        self._saver: Saver = (
            SetSaver(self, self._schedule, self._writer, self.stopwatch)
            if group.size > 1
            else Saver(group.rank, self.registry.own, self._schedule, self._writer, self.stopwatch)
        )
        # A step is finished, but code that belongs to it may still run.
        self._step_is_pending = False
        self._wait_for_rank_0: Callable[[], None] | None = None
        # The stored state is from a `break`, after which the script had gone on to its next run.
        self._left_loop = self.cursor.loop if stored and self._was_left() else None
        if earlier.inexact:
            self.admit(earlier.inexact, is_news=False)
        Session.active = self
        atexit.register(self._close, os.getpid())
        if earlier.folders:
            gc.collect()  # a run's objects refer to each other, and an earlier one's model may fill the device

    @property
    def was_used(self) -> bool:
        """A run of `ddpjob.init` that only evaluates counts too."""
        has_prepared = any(key.kind is not Kind.SCALER for key in self.registry.objects)
        return bool(self.counters.began_at) or (self.call == FIRST_CALL and has_prepared)

    @property
    def stays_left(self) -> bool:
        """The current loop must not go on, though it has rounds left."""
        return self._left_loop == self.cursor.loop

    @property
    def is_resuming(self) -> bool:
        """There is a stored state, and `restore` has not been called yet."""
        return self.registry.is_resuming

    @property
    def is_sharded(self) -> bool:
        return isinstance(self._saver, ShardSaver)

    @property
    def frozen_parts(self) -> Mapping[Key, FrozenPart]:
        """Those that snapshots leave out. People read the files of a `Run`, so there it is none."""
        return {} if self.call == FIRST_CALL else self.registry.frozen

    def use_shards(self) -> None:
        """From here on each rank saves its own part of the state. Before the first sharded object. Collective."""
        if self.is_sharded:
            return
        self._saver.settle()
        self._keeper.wait_for_commits()
        self.group.exchange(None)  # every rank has entered the relay that is about to end
        self._saver.hang_up()
        if self._writer.slots is not None:
            self._writer.slots.unmap()
        self.registry.is_sharded = True
        self._saver = ShardSaver(
            self, self._schedule, self._writer, self.stopwatch, self._settings, self._kept_slot, self._rest_of_shards
        )

    def meet(self, call: str) -> None:
        """With sharded state: raises Error unless every rank has made this call."""
        if isinstance(self._saver, ShardSaver):
            self._saver.meet_for(call)

    def replace_registry(self, stored: Stored | None) -> None:
        """Forgets the tracked objects. Those that are tracked next get their state from `stored`, in `restore`."""
        self.registry = Registry(self.cursor, stored, self.log, restores_early=False)
        self.registry.is_sharded = self.is_sharded
        self.stored_workers = stored.workers if stored else 0
        self._saver.own = self.registry.own

    def track(self, kind: Kind, item: Any, name: str | None = None) -> None:
        """Makes `item` part of the state. Collective."""
        self._refuse_if_ended()
        self.registry.add(kind, item, name)

    def track_wrapper(self, ddp: DistributedDataParallel) -> None:
        """So that it sums gradients in the same order after a resume. Collective."""
        if buckets.matters_for(ddp) and ddp.static_graph:
            self.admit(buckets.STATIC_GRAPH)
        elif buckets.matters_for(ddp):
            self.track(Kind.BUCKETS, buckets.BucketOrder(ddp))

    def admit(self, reason: str, is_news: bool = True) -> None:
        """Says in the log and in the job's status that a fault may change the result, or has."""
        if reason != self.inexact:
            self.inexact = reason
            if is_news:
                self.log.warning("the result may differ from an undisturbed run's: %s", reason)
            self._keeper.tell(Inexact(reason))

    def restore(self, thorough: bool = False) -> None:
        """Puts the state back once more, where the interrupted loop carries on. Collective."""
        self._refuse_if_ended()
        if self.is_resuming:  # an earlier attempt has reported all this, at the step of that time
            self._reports.discard_row()
        stored = self.registry.stored
        self.registry.finish_resume(thorough)
        if stored is not None and stored.was_arranged_otherwise(self.is_sharded):
            self.admit(
                f"step {self.cursor.step} was saved with the state divided among the ranks in another way, so sums now "
                "round differently",
                is_news=self.group.is_main,
            )
        self._freezer.after_resume(self.registry.frozen.values())

    def begin_loop(self) -> None:
        self._refuse_if_ended()
        self.extras.begin_loop()
        if self.call != FIRST_CALL and self.inexact is None:  # a `Run` seeds every step, and so needs no state
            self._admit_hidden_randomness()
        self.is_in_loop = not self.stays_left
        counters, step, self._has_left_loop = self.counters, self.cursor.step, False
        self._reports.end_step(step)
        counters.step, counters.passed_step, counters.epoch, counters.total_steps = step, step, self.cursor.epoch, 0
        self.stopwatch.begin_loop(step)
        self._saver.before_loop()
        counters.note_progress()

    def step_done(self, count: int = 1) -> None:
        counters = self.counters
        if self._step_is_pending:  # it had no safe point, and still gets its line
            self._reports.end_step(self.cursor.step)
        self.cursor.step += count
        self._step_is_pending, self._wait_for_rank_0 = True, None
        counters.step = self.cursor.step
        self.stopwatch.end_step()
        if counters.has_hang_rule != self._timeouts.are_lifted:  # that rule counts from a first step on
            (self._timeouts.lift if counters.has_hang_rule else self._timeouts.put_back)()
        counters.steps_done += count
        counters.last_progress = time.monotonic_ns()
        if counters.profile_steps:
            profiling.after_step()

    def wants_state(self) -> bool:
        """Whether a safe point here will save. For a front end that must note something first."""
        return self._saver.is_due(self.cursor.step)

    def safe_point(self, can_save: Callable[[], bool] = lambda: True, without_step: bool = False) -> None:
        """Saves or pauses, if that is due. It acts once per step, unless `without_step` or a request says so."""
        if self._step_is_pending or without_step or self._schedule.has_requests:
            is_first, self._step_is_pending, step = self._step_is_pending, False, self.cursor.step
            self._reports.end_step(step)
            if is_first:
                self._saver.after_step(step)
            if can_save():
                self._saver.at_safe_point(step, is_first)
            elif is_first:
                self._saver.pass_safe_point(step)
            self.counters.passed_step = step

    def end_loop(self, all_wait: bool = True) -> None:
        """The loop has run to its end. Rank 0 commits, and waits for that. Collective."""
        self._after_loop()
        self._step_is_pending, step = False, self.cursor.step
        self._reports.end_step(step)
        self._reports.flush()
        self._saver.at_loop_end(step)
        self._let_rank_0_finish(all_wait)
        self.counters.passed_step = step

    def leave_loop(self, is_break: bool = True) -> None:
        """The script has left the loop, by a `break` or an exception. `is_break` is the front end's best guess."""
        if self.is_sharded and not is_break:  # the other ranks would not come to a snapshot
            self.abandon_loop()
            return
        self._after_loop()
        self._step_is_pending, self._has_left_loop = False, True
        self._reports.end_step(self.cursor.step)
        with self._freezer.reading_all():  # this snapshot may become the last checkpoint
            self._saver.after_leaving_loop(self.cursor.step)
        self._let_rank_0_finish(all_wait=False)  # an exception on one rank alone comes this way too

    def abandon_loop(self) -> None:
        """The script has left the loop in a state that must not be saved."""
        self._after_loop()
        self._step_is_pending = False
        self._saver.after_abandoning_loop()

    def wait_for_rank_0(self) -> None:
        """Until it has saved what the last loop left behind, or the named checkpoint of this step."""
        wait, self._wait_for_rank_0 = self._wait_for_rank_0, None
        if wait is not None:
            wait()

    def save(self, name: str | None, is_in_loop: bool) -> None:
        """A checkpoint at the next safe point, or at once outside a loop."""
        self._refuse_if_ended()
        if self.is_resuming:  # an earlier attempt has done this, with the state of that time
            return
        if not is_in_loop and name is None and sys.exc_info()[0] is not None:
            self.log.warning("save() does nothing while an exception is handled: a step may be half done")
            return
        self._schedule.request(name)
        if not is_in_loop and self.is_sharded:
            self._saver.outside_loop(self.cursor.step)
        elif not is_in_loop:
            step = self.cursor.step
            self.group.main_first(f"save {name} {step}", lambda: self._saver.outside_loop(step))

    def save_as(self, name: str) -> None:
        """A named checkpoint of the replicated state as it is now, in the middle of a step too."""
        self._refuse_if_ended()
        check_name(name)
        if not self.is_resuming:
            step = self.cursor.step
            if isinstance(self._saver, ShardSaver):
                self._saver.write_named(step, [name])
            elif self.group.is_main:
                with self.stopwatch.snapshot(), self.busy(SAVE_SECONDS):
                    self.group.main_first(f"save {name} {step}", lambda: self._writer.write_named(step, [name]))
            else:
                # Only a rank that goes on to load waits. Rank 0 may not have made this call, if it goes by its loss.
                self._wait_for_rank_0 = functools.partial(self.group.main_first, f"save {name} {step}", lambda: None)

    def report(self, values: Mapping[str, Any]) -> None:
        self._refuse_if_ended()
        self._reports.add(values)

    def end_report(self) -> None:
        """Of a step that has no safe point."""
        self._reports.end_step(self.cursor.step)

    def discard_report(self) -> None:
        """Of a step that was begun and never finished."""
        self._reports.discard_row()

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self.counters.busy(seconds)

    def allow_any_time(self) -> None:
        """Until the next step, only torch's own timeouts end a hang."""
        self.counters.allow(math.inf)
        self._timeouts.put_back()

    def wait_for_data(self) -> None:
        """The time up to `work` is spent on fetching a batch."""
        self.stopwatch.switch(Part.DATA)

    def work(self) -> None:
        self.stopwatch.work()

    def _admit_hidden_randomness(self) -> None:
        models = (item for key, item in self.registry.objects.items() if key.kind is Kind.MODEL)
        if layer := next(filter(None, map(randomness.layer_with_hidden_state, models)), None):
            self.admit(
                f"cuDNN keeps the random state for the dropout inside {layer}, and a resume cannot restore it. "
                "Put nn.Dropout between single layers instead, or set torch.backends.cudnn.enabled = False",
                is_news=self.group.is_main,
            )

    def _after_loop(self) -> None:
        self.is_in_loop = False
        self.lockstep.stop()
        profiling.finish()

    def _refuse_if_ended(self) -> None:
        if Session.active is not self:
            raise Error(
                f"this run has ended, since {self.call} was called again. Train, save and report before that call, "
                "or use what it returned."
            )

    def _was_left(self) -> bool:
        return bool(self.group.decide(0, lambda: runs.was_left_at(self.output_dir, self.cursor)))

    def _end(self, group: Group) -> runs.EarlierRuns:
        """Before the script's next run, whose `group` this is. Collective."""
        if not self.is_closed:  # or the next run has failed to start before
            group.exchange(None)  # every rank has come here, so no fault has ended the last loop
            self._saver.settle()
            if failure := next(filter(None, group.exchange(self._saver.failure)), None):
                raise Error(failure)
            if group.is_main and self._has_left_loop and self.call == FIRST_CALL:  # a guard's own state says so
                runs.note_break(self.output_dir, self.cursor)
            self._saver.commit_left_behind()
            atexit.unregister(self._close)
            self._shut(is_clean=True)
            group.exchange(None)  # the next hello makes an agent clear its slots
            self._saver.hang_up()
            self._reports.let_go()
            if self._writer.slots is not None:
                self._writer.slots.unmap()
            self._keeper.let_go()
            self._timeouts.put_back()
            self.at_end.close()
        return self._earlier.plus(self.output_dir, self.cursor.step, self.inexact)

    def _let_rank_0_finish(self, all_wait: bool) -> None:
        self._wait_for_rank_0 = functools.partial(self.group.main_first, f"loop {self.cursor.loop}", lambda: None)
        if all_wait or self.group.is_main:
            self.wait_for_rank_0()

    def _capture(self, commit: bool, thorough: bool) -> Capture:
        # Rank 0's snapshots last only as long as its agent, which has the lines.
        lines = self._reports.before_snapshot(carries_lines=commit or not self.group.is_main)
        frozen = self.frozen_parts
        seconds = self._freezer.before_capture(frozen.values(), thorough)
        return capture(self.cursor, self.registry.objects, lines, self.call, frozen, seconds, self.extras.state_dict())

    def _rest_of_shards(self) -> dict[str, Any]:
        lines = self._reports.before_snapshot(carries_lines=self.group.is_main)
        return {"cursor": asdict(self.cursor), "lines": lines, "call": self.call, "extras": self.extras.state_dict()}

    def _close(self, pid: int) -> None:
        if os.getpid() != pid:  # a fork of the script
            return
        self._shut(is_clean := exits_cleanly())
        # It was found after a `break`, or the script has caught the Error.
        if is_clean and self.group.is_main and self._saver.failure is not None:
            LastWords().fail_at_exit(Error(self._saver.failure))

    def _shut(self, is_clean: bool) -> None:
        self.is_closed = True
        self._after_loop()
        self.counters.allow(EXIT_SECONDS)
        if is_clean:
            self.work()
            self._reports.end_step(self.cursor.step)
        self._reports.close(is_clean)
        self._saver.close(is_clean)
        self.marks.close()
