"""The public interface for a loop of the script's own: `ddpjob.protect`, and the `Guard` that it returns."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from ddpjob.errors import Error
from ddpjob.frontends.guard import counting, frames, layouts
from ddpjob.frontends.guard.loops import Stage
from ddpjob.frontends.guard.nest import Nest
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.guard.place import StoredPlace
from ddpjob.frontends.guard.way_back import WayBack
from ddpjob.session import loading, output
from ddpjob.session.group import Group
from ddpjob.session.session import Session, exits_cleanly, prepare_process
from ddpjob.state.buffers import Buffers
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.wire.last_words import LastWords
from ddpjob.wire.settings import JobSettings

Item = TypeVar("Item")


def protect(*objects: Any, output_dir: str | os.PathLike[str] | None = None, **named: Any) -> "Guard":
    """Makes a training loop of your own survive faults: saves the given objects as it runs, and restores them.

    Call it on every rank, after `init_process_group` or `accelerator.prepare`, and just before the loop. Then wrap the
    loops in the guard that it returns. If the output folder holds an earlier state, the objects get it back in place.
    The script keeps its own seeds, samplers and DDP wrapper.

    A script may train several models in turn, as in a k-fold. Each further call ends the current run and starts
    another, in the subfolder `run-<n>` of the output folder unless it is given a folder of its own.

    Args:
        *objects: What the loop changes and reads again later: models, optimizers, anything else with `state_dict` and
            `load_state_dict`, random generators, tensors, arrays, and containers such as dicts and lists. There must be
            an optimizer among these or `named`, since the guard counts its steps. `None` is ignored. A resume matches
            the objects with the saved ones by kind and order.
        output_dir: The folder for checkpoints, metrics and the log. `None` takes the job's output folder, which is the
            variable `DDPJOB_OUTPUT_DIR`. If that is not set, as under plain `python` or `torchrun`, each start gets a
            new folder under `ddpjob-runs/`, and so resumes nothing.
        **named: More such objects, as in `best=best`. A resume matches these by their keyword, except for models and
            optimizers, which always go by their order.

    Returns:
        The `Guard` to wrap the loops in.

    Raises:
        Error: An object cannot be saved or does not fit the saved state, or an optimizer or its model is missing. Also
            if the job has several workers and no process group yet, if the previous run has not trained yet or is still
            in its loop, or if this process has called `ddpjob.init`.
    """
    prepare_process("ddpjob.protect")
    protected, settings = Protected(objects, named), JobSettings.from_environment()
    group = Group.adopt(protected.device)
    session = Session("ddpjob.protect", group, settings, output_dir, Cursor(0, group.size))
    output.leave_seed(settings, group)
    if layouts.is_sharded(protected, group):
        session.use_shards()
    if settings.init_from and not session.is_resuming and protected.models:
        loading.start_from(settings.init_from, protected.models[0], session)
    for model in protected.models:
        session.track(Kind.MODEL, model)
        session.track(Kind.BUFFERS, Buffers(model))
    session.extras.more_parameters = protected.bare_tensors()
    for scheduler in protected.schedulers():
        session.extras.add_scheduler(scheduler)
    for optimizer in protected.optimizers:
        session.track(Kind.OPTIMIZER, optimizer)
    session.registry.restore_groups()
    for key, holder in protected.holders.items():
        session.track(Kind.OBJECT, holder, key)
    nest = Nest(session, protected)
    session.track(Kind.GUARD, nest.place)
    if session.is_resuming:
        _begin_resume(session, protected, nest)
    at_exit = atexit.register(functools.partial(_at_exit, nest, os.getpid()))
    session.at_end.callback(atexit.unregister, at_exit)
    return Guard(session, nest)


def _begin_resume(session: Session, protected: Protected, nest: Nest) -> None:
    stored: StoredPlace | None = session.registry.stored_own(Key(Kind.GUARD, "0"))
    if stored is None:
        raise Error(
            "the stored state is a named checkpoint, which holds no place in the script's loops. "
            "Use another output folder, with checkpoint.initFrom if you want to start from its weights."
        )
    group, has_same_seed = session.group, stored["seed"] == nest.place.seed
    if stored["inexact"]:
        session.admit(stored["inexact"], is_news=False)
    if session.stored_workers != group.size:
        session.admit(
            f"step {session.cursor.step} was saved by {session.stored_workers} worker(s), and {group.size} carry on "
            "at the same share of the epoch. The batches now differ",
            is_news=group.is_main,
        )
        nest.notes.restores_processes = False
        # A new rank has rank 0's part. With a seed of its own, it must not draw what rank 0 draws.
        nest.notes.restores_random = group.rank < session.stored_workers or has_same_seed
    elif not has_same_seed:
        session.admit(
            "torch had another seed when this run began, so what the script draws before its loop, such as a "
            "random_split, now differs. Call torch.manual_seed at the top of the script"
        )
    for key, holder in protected.holders.items():
        # Generators wait for their loop. Code before it draws from them as it did in the first attempt.
        holder.restores_generators = False
        if (state := session.registry.stored_own(Key(Kind.OBJECT, key))) is not None:
            holder.load_state_dict(state)
        holder.restores_generators = nest.notes.restores_random
    nest.way_back = WayBack(stored, session, protected, nest.notes)


def _at_exit(nest: Nest, pid: int) -> None:
    if os.getpid() != pid or not exits_cleanly():
        return
    nest.leave_all()
    # A script that ends before it is back in its loop would succeed with a model that is half trained.
    if nest.way_back is not None and nest.way_back.was_training:
        LastWords().fail_at_exit(nest.way_back.lost())


class Guard:
    """Wraps a script's loops, so that after a fault they carry on where they were. `ddpjob.protect` returns it.

    Write `for epoch in guard(range(10))` and `for batch in guard(loader)`. After a fault the script runs again from the
    top, and each guarded loop goes straight to the item that it had when the state was saved.

    The guard saves only at a **safe point**: when a guarded loop has fetched an item, and an optimizer has stepped
    during the item before it.
    """

    def __init__(self, session: Session, nest: Nest) -> None:
        self.output_dir: Path = session.shared_dir
        """The output folder, for the script's own files. A script's runs share it, unless `protect` names another."""
        self.own_dir: Path = session.output_dir
        """The folder with this run's checkpoints, metrics and log.

        It is `output_dir`, unless an earlier run of the script has used that. Then it is the subfolder `run-<n>`.
        """
        self._session = session
        self._nest = nest

    def __call__(self, iterable: Iterable[Item]) -> "Guarded[Item]":
        """Wraps what a `for` loop reads, as `tqdm` does, so that a resumed loop starts where it left off.

        Guarded loops may be nested to any depth, and may follow one another. All ranks must go through the loops that
        train in the same way. `enumerate` or `tqdm` may stand around the guard. Put any other wrapper inside it, as in
        `guard(zip(first, second))`.

        Args:
            iterable: What the loop reads. A resume skips ahead in a `range`, a list or a `DataLoader`, and restores an
                object that has `state_dict` and `load_state_dict`. It reads anything else again from the start, such as
                a generator or a loader over an `IterableDataset`.

        Returns:
            An iterable with the same items, length and public attributes.

        Raises:
            Error: The argument is nothing that a `for` loop can read.
        """
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise Error(f"guard(...) got a {type(iterable).__name__}. Give it what a for loop reads, such as a range.")
        caller = sys._getframe(1)
        return Guarded(self._nest, iterable, f"{caller.f_code.co_name}, line {caller.f_lineno}")

    @property
    def step(self) -> int:
        """The number of optimizer steps in this run so far, including those before a resume.

        Several optimizers that step during one item of a loop, as in a GAN, count as one step.
        """
        return self._session.cursor.step if self._nest.way_back is None else self._nest.notes.step

    def report(self, /, **values: Any) -> None:
        """Records numbers for the current step, as in `guard.report(loss=loss)`. One rank may call it alone.

        They go to the job's status, Prometheus and `metrics.jsonl`. The file gets the last value that rank 0 reported
        in each step: nothing is averaged over the ranks. The call never waits for the GPU, so pass a tensor as it is,
        without `.item()`.

        Args:
            **values: Numbers or tensors of one element, by name. A run keeps up to 64 names, and drops further ones
                with a warning.

        Raises:
            Error: A value is not a single number, or a name is not printable or has more than 128 characters.
        """
        self._session.report(values)

    def save(self, name: str | None = None) -> None:
        """Writes a checkpoint: one to resume from, or with a name, one that keeps the current weights.

        Rank 0's call decides, so the other ranks may make the call or leave it out. The exception is sharded state, as
        under FSDP, where each rank writes its own part: there every rank must make a call that has a `name` or is
        outside a loop.

        Args:
            name: Writes the models and optimizers at once to `checkpoints/<name>` in `own_dir`, and replaces an earlier
                checkpoint of that name. `ddpjob.load_weights` reads it, but no run can resume from it. It does not
                count towards the job's `checkpoint.keep`, so newer checkpoints do not push it out. Use up to 64
                letters, digits, `.`, `_` and `-`. `None` writes an ordinary checkpoint at the next safe point, or at
                once after the loop. If an exception has ended the loop, or steps have followed it, `None` only logs a
                warning, since no run could resume from that state.

        Raises:
            Error: The name is not allowed. It must begin with a letter or a digit, and be neither `named` nor
                `step-...`.
        """
        if name is not None:
            self._session.save_as(name)
        elif self._nest.open or self._nest.end_step == self._session.cursor.step:
            self._session.save(None, is_in_loop=bool(self._nest.open))
        elif self._nest.place.loops and self._session.group.is_main:
            self._session.log.warning(
                "guard.save() does nothing here, since no run could resume from this state: an exception has ended "
                "the guarded loop, or steps have followed it. To keep the weights, give a name: guard.save('last')"
            )

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Announces long work without batches, as in `with guard.busy(600):`, so that it is not taken for a hang.

        A job that makes no progress for `hangTimeoutSeconds` is restarted. Inside the `with` block it gets more time.
        One rank may call it alone.

        Args:
            seconds: How many seconds the block may take, on top of `hangTimeoutSeconds`.

        Returns:
            A context manager. The extra time ends with its block.
        """
        return self._session.busy(seconds)


class Guarded(Generic[Item]):
    """What `guard(iterable)` returns. It has the iterable's length and attributes."""

    def __init__(self, nest: Nest, source: Any, site: str) -> None:
        self._guarded = nest, source, site

    def __iter__(self) -> Iterator[Item]:
        # The bar of tqdm.auto makes an iterator that it never reads. As a loop, that would give the next one another
        # name on the ranks that have a bar.
        if sys._getframe(1).f_globals.get("__name__") == "tqdm.asyncio":
            source: Iterable[Item] = self._guarded[1]
            return iter(source)
        return _Items(*self._guarded)

    def __len__(self) -> int:
        return len(self._guarded[1])

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._guarded[1], name)


class _Items:
    """Usually only the `for` holds this, so a `break` ends it."""

    def __init__(self, nest: Nest, source: Any, site: str) -> None:
        self._nest = nest
        self._is_counting_up = False
        self._loop = nest.begin(source, site)

    def __iter__(self) -> "_Items":
        return self

    def __next__(self) -> Any:
        if self._loop.stage is not Stage.SEEKING:
            return None if self._is_counting_up else self._nest.advance(self._loop, self)
        item = self._nest.advance(self._loop, self)
        # `enumerate(guard(loader))` must count on. It numbers an item after asking for it, so it can be fed blanks now.
        if self._loop.index and (counter := counting.enumerate_around(self)) is not None:
            self._is_counting_up = True
            for _ in range(self._loop.index):
                next(counter)
            self._is_counting_up = False
        return item

    def __del__(self) -> None:
        if "_loop" in vars(self) and self._loop.is_open:
            self._nest.leave(self._loop, Stage.LEFT if frames.is_breaking() else Stage.FAILED)
