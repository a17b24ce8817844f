"""`ddpjob.protect` and the `Guard` that it returns."""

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
    """Makes `objects` the run's state, and resumes them if there is a stored one. Collective.

    It takes models, optimizers, anything else with `state_dict` and `load_state_dict`, random generators, tensors,
    arrays, and dicts and lists. All are restored in place. Call it just before the loop.

    A job supplies `output_dir`. Outside one, the output goes to a new folder under `ddpjob-runs/`, and a given
    `output_dir` resumes what it holds. A later call ends this run and starts another, in the subfolder `run-<n>` unless
    it is given a folder of its own.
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
    """Wraps the script's loops, so that they start where the run left off."""

    def __init__(self, session: Session, nest: Nest) -> None:
        self.output_dir: Path = session.shared_dir
        # It has the checkpoints, the metrics and the log. A later run of the script has a subfolder of `output_dir`.
        self.own_dir: Path = session.output_dir
        self._session = session
        self._nest = nest

    def __call__(self, iterable: Iterable[Item]) -> "Guarded[Item]":
        """Wraps a loop, as tqdm does, at any depth. All ranks must run the loops that train alike."""
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise Error(f"guard(...) got a {type(iterable).__name__}. Give it what a for loop reads, such as a range.")
        caller = sys._getframe(1)
        return Guarded(self._nest, iterable, f"{caller.f_code.co_name}, line {caller.f_lineno}")

    @property
    def step(self) -> int:
        """Optimizer steps so far, in all attempts."""
        return self._session.cursor.step if self._nest.way_back is None else self._nest.notes.step

    def report(self, /, **values: Any) -> None:
        """To the status, Prometheus and metrics.jsonl. Never waits for the GPU. Not collective."""
        self._session.report(values)

    def save(self, name: str | None = None) -> None:
        """Commits a checkpoint at the next safe point, or at once after the loop. Rank 0's call counts.

        A named one is written at once, to `checkpoints/<name>`. It has the models and the optimizers, replaces the
        last of that name, and is outside `keep`. Not collective, unless the state is sharded.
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
        """A context for work without steps: the hang rule waits `seconds` longer. Not collective."""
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
