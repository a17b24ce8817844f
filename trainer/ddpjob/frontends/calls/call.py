"""Protects one `train()` or `fit()`: decides where its state may be saved, and leads a resume back to that place.

Such a place is a safe point. As under `ddpjob.protect`, it comes just after the framework has fetched a batch, provided
that it has made a step since the batch before. By then that step's logging, evaluation and saving are over, and a
resumed epoch always has a batch left to train on.
"""

import enum
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch

from ddpjob.errors import Error
from ddpjob.frontends.calls.attributes import Attributes, StoredAttributes
from ddpjob.frontends.calls.batches import Batches, Trail
from ddpjob.frontends.calls.trained import StoredTrained, Trained
from ddpjob.frontends.rewind import feeds
from ddpjob.frontends.rewind.loaders import Loaders
from ddpjob.frontends.rewind.passes import Pass
from ddpjob.session import loading
from ddpjob.session.session import Session
from ddpjob.state import randomness
from ddpjob.state.buffers import Buffers
from ddpjob.state.keys import Kind
from ddpjob.wire.settings import JobSettings

# Between two steps the script may evaluate, save or compute metrics, and it cannot tell us how long that takes.
_BETWEEN_STEPS_SECONDS = 3600


class Framework(Protocol):
    """What a call asks of its front end."""

    def loaders(self) -> Mapping[str, Any]:
        """Those that outlive a pass, under names that are the same in every attempt."""

    def read(self) -> dict[str, Any]:
        """The framework's own counters, as plain values and tensors."""

    def write(self, state: dict[str, Any]) -> None:
        """After the model and the optimizers have been loaded."""


class Moment(TypedDict):
    random: dict[str, str]
    loaders: dict[str, Any]


class Place(TypedDict):
    """The batch of a safe point."""

    epoch: int
    index: int
    # From just before the epoch's iterator was made.
    start: Moment
    trail: Trail
    fingerprint: int


class StoredCall(TypedDict):
    settings: dict[str, str]
    # By the framework's own count.
    step: int
    # None once the call has returned `result`.
    place: Place | None
    result: Any
    now: Moment
    trained: StoredTrained
    attributes: StoredAttributes
    framework: dict[str, Any]
    inexact: str | None


class Stage(enum.Enum):
    # Before the first batch of a call that has no stored state.
    NEW = enum.auto()
    # On the way to the batch at which the stored state was saved.
    SEEKING = enum.auto()
    TRAINING = enum.auto()
    # It has turned out that the state cannot be saved.
    UNSAVED = enum.auto()
    # An earlier attempt has finished the call, and `load_end` takes the place of training.
    FINISHED = enum.auto()


def separate_copies(workers: int, fix: str) -> Error:
    return Error(
        f"this job has {workers} workers, and each would train a separate copy of the model. {fix}, or run the job "
        "with one worker. If the copies are meant, set protect: 'off'."
    )


class Call:
    def __init__(
        self,
        session: Session,
        loaders: Loaders,
        settings: dict[str, str],
        stored: StoredCall | None,
        init_from: str | None,
    ) -> None:
        self.stored = stored
        self.stage = Stage.NEW if stored is None else Stage.SEEKING if stored["place"] else Stage.FINISHED
        self.has_other_size = stored is not None and session.stored_workers != session.group.size
        # The batch that a resume goes to. At another size, the front end chooses another.
        self.goal = (stored["place"]["epoch"], stored["place"]["index"]) if stored and stored["place"] else (0, 0)
        self.log: logging.Logger = session.log
        # Is told at each safe point whether it is to save, and may put that off.
        self.lets_save: Callable[[bool], bool] = lambda _: True
        self._early: Attributes | None = None
        self._session = session
        self._loaders = loaders
        self._settings = settings
        self._init_from = init_from
        self._step = stored["step"] if stored else 0
        self._epoch = self._total_steps = self._safe_points = 0
        self._batches: Batches | None = None
        self._is_fetching = self._has_stepped = self._wants_commit = False
        self._place: Place | None = None
        self._result: Any = None

    def watch_early(self, model: torch.nn.Module, roots: Mapping[str, Any], skipped: Collection[str]) -> None:
        """Before `attach`, where the framework loads a checkpoint. So what follows from that is saved. Collective."""
        self._early = Attributes(trained := Trained(model, model, []), roots, skipped)
        self._begin_with(trained)

    def attach(
        self, framework: Framework, trained: Trained, roots: Mapping[str, Any], skipped: Collection[str] = ()
    ) -> None:
        """Once the framework has made its optimizers, and before its hooks for the start of training. Collective.

        Whatever changes in `roots` from here on is saved, except under the paths in `skipped`.
        """
        session = self._session
        is_one_model = trained.ddp is not None or trained.is_sharded or session.group.size == 1
        if not is_one_model and any(each.requires_grad for each in trained.parameters()):
            raise separate_copies(session.group.size, "Let the trainer wrap the model in DistributedDataParallel")
        self._begin_with(trained)
        self._framework, self._trained = framework, trained
        self.attributes = self._early or Attributes(trained, roots, skipped)
        self.attributes.follow(trained, roots, skipped)
        session.track(Kind.MODEL, trained.model)
        session.track(Kind.BUFFERS, Buffers(trained.model))
        if trained.ddp is not None:
            session.track_wrapper(trained.ddp)
        session.track(Kind.GUARD, self)
        if (reason := trained.why_unsavable()) is not None:
            self._stop_saving(reason)
            return
        for optimizer in trained.optimizers:
            session.track(Kind.OPTIMIZER, optimizer)

    def count_from(self, step: int, total_steps: int) -> None:
        """By the framework's count, which its own checkpoint may have moved. `total_steps` is 0 if unknown."""
        cursor = self._session.cursor
        if self.stage is Stage.NEW:
            self._step, cursor.step = step, max(cursor.step, step)
        self._total_steps = total_steps and total_steps + cursor.step - self._step

    def load_end(self) -> Any:
        """In place of training. Returns what the call has returned. Collective."""
        assert self.stored is not None
        result = self.stored["result"]
        self._restore()
        return result

    def begin_epoch(self, epoch: int, sources: Sequence[Any]) -> None:
        """Just before the framework makes an iterator over the loaders in `sources`."""
        self._close_epoch()
        self._epoch, self._batches = epoch, Batches(sources)
        if self.stage is Stage.SEEKING and self.stored and self.stored["place"] and not self.has_other_size:
            self._put_back(self.stored["place"]["start"])
        self._start = self._moment()

    def fetch(self, items: Iterator[Any]) -> Any:
        """In place of `next(items)`, for each batch that the framework trains on."""
        session, batches = self._session, self._batches
        assert batches is not None
        if self.stage is Stage.NEW:
            self._begin_training()
        session.wait_for_data()
        if batches.index < 0:  # an epoch's first batch may wait for a shuffle, or for the loader's processes
            self.allow_time()
        else:
            self.expect_step()
        self._is_fetching = True
        try:
            item = self._seek(batches, items) if self.stage is Stage.SEEKING else batches.fetch(items)
        except StopIteration:
            self.allow_time()
            raise
        finally:
            self._is_fetching = False
            session.work()
        if self._has_stepped:
            self._safe_point(batches, item)
        self.expect_step()
        return item

    def step_done(self, is_safe: bool = True) -> None:
        """The optimizers have stepped. Without `is_safe`, the next batch brings no safe point."""
        self._step, self._has_stepped = self._step + 1, is_safe
        self._session.step_done()
        self.allow_time()

    def allow_time(self) -> None:
        """Until the next batch, the hang rule waits long. Each batch of an evaluation renews that."""
        self._session.counters.allow(_BETWEEN_STEPS_SECONDS)

    def expect_step(self) -> None:
        """The usual hang rule holds again. A rank that waits for the others must not put it off for them."""
        counters = self._session.counters
        counters.note_progress()
        counters.busy_until = 0

    def report(self, logged: Mapping[str, Any]) -> None:
        """Passes over what is no number, since the script did not write it for us."""
        for name, value in logged.items() if self.stage is not Stage.SEEKING else ():
            try:
                self._session.report({str(name): value})
            except Error:
                continue

    def note_own_checkpoint(self) -> None:
        """The framework has saved on every rank. Ours follows, so that a restarted script finds none that is newer."""
        self._wants_commit = True

    def note_processes_ended(self) -> None:
        """The framework has ended its loaders' persistent processes, so the next pass starts new ones."""
        self._loaders.forget_processes()

    def share_loaded(self, model: torch.nn.Module) -> None:
        """After every rank has loaded a file of rank 0's. With a bucket, other nodes do not have it. Collective."""
        group = self._session.group
        if JobSettings.from_environment().output_uri and group.size > group.local_size and not self._trained.is_sharded:
            loading.take_rank_0s(model, group)

    def admit(self, reason: str) -> None:
        self._session.admit(reason, is_news=self._session.group.is_main)

    def end(self, result: Any) -> None:
        """The call is about to return `result`, which consists of plain values. Collective."""
        self._close_epoch()
        if self.stage is Stage.SEEKING:
            raise self._other_data("has ended before it came back to its batch")
        if self.stage is Stage.TRAINING and self._may_save(is_due=True):
            self._place, self._result = None, result
            self._session.counters.total_steps = self._session.cursor.step
            self._session.end_loop()

    def abandon(self) -> None:
        """An exception has ended the call, so its last safe point stays the place to resume."""
        self._close_epoch()
        self._session.abandon_loop()

    def before_batch(self, this: Pass) -> None:
        """Of any DataLoader."""
        if self._is_fetching and self._batches is not None:
            if this.reader is None:
                self._batches.adopt(this)
                if this.doubt:
                    self.admit(this.doubt)
        elif this.batches_given and this.safe_points_before != self._loaders.safe_points:
            self.admit("the script reads a DataLoader of its own across steps, and a resume starts that one over")

    def state_dict(self) -> StoredCall:
        return StoredCall(
            settings=self._settings,
            step=self._step,
            place=self._place,
            result=self._result,
            now=self._moment(),
            trained=self._trained.read(),
            attributes=self.attributes.read(),
            framework=self._framework.read(),
            inexact=self._session.inexact,
        )

    def load_state_dict(self, state: StoredCall) -> None:
        if lost := self.attributes.write(state["attributes"]):
            self._session.admit(
                f"the resume at step {self._session.cursor.step} could not restore {', '.join(lost[:5])}. Make such "
                "an object before training begins, and let it hold only tensors, numbers, lists and dicts"
            )
        self._framework.write(state["framework"])
        # A new rank has rank 0's part, and must not draw what rank 0 draws.
        if self._session.group.rank < self._session.stored_workers:
            self._put_back(state["now"], with_loaders=not self.has_other_size)

    def _begin_with(self, trained: Trained) -> None:
        if trained.is_sharded:
            self._session.use_shards()
        source, self._init_from = self._init_from, None
        if source and self.stored is None:
            loading.start_from(source, trained.model, self._session)

    def _seek(self, batches: Batches, items: Iterator[Any]) -> Any:
        place = self.stored and self.stored["place"]
        assert place
        try:
            item = batches.seek(items, self.goal[1], None if self.has_other_size else place["trail"])
        except StopIteration:
            if not self.has_other_size:
                raise self._other_data(f"has fewer than the {self.goal[1] + 1} batches that it had") from None
            self._restore()  # a stream, of which each rank now gets less
            self._begin_training()
            raise
        if not self.has_other_size and feeds.fingerprint(item) != place["fingerprint"]:
            self._session.admit(
                f"after the resume at step {self._session.cursor.step}, the data has given another batch than before. "
                "Let its order and content follow from seeded generators of its own"
            )
        self._restore()
        self._begin_training()
        return item

    def _restore(self) -> None:
        assert self.stored is not None
        self._trained.write(self.stored["trained"])
        self._session.restore(thorough=True)
        self._trained.share_again()

    def _begin_training(self) -> None:
        self.stage = Stage.TRAINING
        self._session.begin_loop()
        trained = [each for each in self._trained.parameters() if each.requires_grad]
        if trained and self._trained.ddp is not None:  # its gradient comes last, and then the rank waits for the others
            trained[0].register_post_accumulate_grad_hook(self._session.stopwatch.own_time.pause)

    def _safe_point(self, batches: Batches, item: Any) -> None:
        session, self._has_stepped = self._session, False
        session.counters.epoch = session.cursor.epoch = self._epoch
        session.counters.total_steps = self._total_steps
        self._loaders.safe_points += 1
        if self.stage is not Stage.TRAINING or not self._may_save(self._wants_commit or session.wants_state()):
            session.end_report()
            return
        if self._wants_commit:
            self._wants_commit = False
            session.save(None, is_in_loop=True)
        is_due = session.wants_state()
        if saves := self.lets_save(is_due) and is_due:
            trail, fingerprint = batches.trail(), feeds.fingerprint(item)
            self._place = Place(
                epoch=self._epoch, index=batches.index, start=self._start, trail=trail, fingerprint=fingerprint
            )
        session.safe_point(lambda: saves)

    def _may_save(self, is_due: bool) -> bool:
        self._safe_points += 1
        if self._safe_points == 1 and (reason := self._trained.why_unsavable()) is not None:
            self._stop_saving(reason)
        elif is_due and (name := self._trained.reshaped()) is not None:
            self.stage = Stage.UNSAVED
            self.admit(
                f"nothing more is saved, and a fault repeats the rest of this training: the model's {name} has come, "
                "gone or changed its shape. Give the model its final tensors before training begins"
            )
        return self.stage is Stage.TRAINING

    def _stop_saving(self, reason: str) -> None:
        if self.stored is not None:
            raise Error(f"the stored state cannot be loaded: {reason}. Use another output folder.")
        self.stage = Stage.UNSAVED
        self.admit(f"nothing is saved, and after a fault this training starts over: {reason}")

    def _moment(self) -> Moment:
        self._loaders.rename(self._framework.loaders())
        return Moment(random=randomness.read(), loaders=self._loaders.read())

    def _put_back(self, moment: Moment, with_loaders: bool = True) -> None:
        if with_loaders:
            self._loaders.rename(self._framework.loaders())
            self._loaders.write(moment["loaders"], with_generators=True, with_processes=True)
        randomness.write(moment["random"])

    def _close_epoch(self) -> None:
        if self._batches is not None:
            self._batches.is_open = False

    def _other_data(self, what: str) -> Error:
        return Error(
            f"the stored state is from step {self._session.cursor.step}, and the training data {what}. Resume with the "
            "same data, or use another output folder."
        )


class Fetching:
    """Stands in for the iterator that a framework takes its training batches from."""

    def __init__(self, call: Call, items: Iterator[Any]) -> None:
        self._call, self._items = call, items

    def __iter__(self) -> "Fetching":
        return self

    def __next__(self) -> Any:
        return self._call.fetch(self._items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)
