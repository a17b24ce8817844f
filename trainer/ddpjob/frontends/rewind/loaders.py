"""Saves what each of the script's DataLoaders carries from one pass over its data to the next.

That includes the loaders that no guard wraps, since they share the script's random state. For example, a loader with
persistent processes draws a seed in its first pass only. A script may also start a pass before we see the loader, as in
`guard(enumerate(loader))`. So this module hooks into the DataLoader class itself. It changes no batch.
"""

import collections
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddpjob.frontends.rewind import loader_parts
from ddpjob.frontends.rewind.loader_attributes import LoaderAttributes
from ddpjob.frontends.rewind.loader_processes import States
from ddpjob.frontends.rewind.passes import Pass
from ddpjob.state import randomness

_PASS, _EARLIER_PASS = "_ddpjob_pass", "_ddpjob_earlier_pass"


class _Processes(TypedDict):
    """A loader's persistent processes, between two passes."""

    seed: int
    states: dict[int, States]


@dataclass
class _Record:
    # The same in every attempt. None until the first guarded loop has seen all loaders.
    key: str | None = None
    # What the next pass starts with, after a resume.
    restored: _Processes | None = None
    attributes: LoaderAttributes | None = None

    def attributes_of(self, loader: Any) -> LoaderAttributes:
        self.attributes = self.attributes or LoaderAttributes(loader)
        return self.attributes


def is_loader(kind: type) -> bool:
    """Accelerate's loaders only pretend to be DataLoaders, and hold one."""
    return issubclass(kind, DataLoader) or any(each.__name__ == "DataLoaderAdapter" for each in kind.__mro__)


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError, OverflowError):
        return None


class Loaders:
    def __init__(self, on_read: Callable[[Pass], None], where: Callable[[], str | None]) -> None:
        """`on_read` runs before each batch. `where` names the open loops' items, or is None before the first loop."""
        self.safe_points = 0
        self._on_read = on_read
        self._where = where
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._born: tuple[str | None, int] = None, 0
        self._thread = os.getpid(), threading.get_ident()
        self._starting: tuple[Any, Pass] | None = None
        self._hook_in()

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._records))

    def name_all(self, loaders: list[Any], variables: Mapping[int, str]) -> dict[str, Any]:
        """Gives keys to the loaders that exist before the first loop. `variables` has the script's names, by id."""
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for loader in sorted(loaders, key=lambda each: (variables.get(id(each), ""), length_of(each) or 0)):
            kind = "/".join(type(each).__name__ for each in (loader, loader.dataset, loader.sampler))
            counts[kind] += 1
            key = self._records.setdefault(loader, _Record()).key = f"{kind} {counts[kind]}"
            named[key] = loader
        return named

    def rename(self, loaders: Mapping[str, Any]) -> None:
        """From now on only these have keys."""
        for record in self._records.values():
            record.key = None
        for key, loader in loaders.items():
            self._records.setdefault(loader, _Record()).key = key

    def read(self) -> dict[str, Any]:
        state = {}
        for loader, record in list(self._records.items()):
            if record.key is not None:
                state[record.key] = {
                    **loader_parts.read(loader),
                    "processes": self._processes_of(loader, record),
                    "attributes": record.attributes_of(loader).read(),
                }
        return state

    def write(self, state: Mapping[str, Any], with_generators: bool, with_processes: bool) -> None:
        for loader, record in list(self._records.items()):
            if record.key is not None and record.key in state:
                loader_parts.write(loader, state[record.key], with_generators)
                if with_processes and "attributes" in state[record.key]:
                    record.attributes_of(loader).write(state[record.key]["attributes"])
                if with_processes and state[record.key]["processes"] is not None:
                    record.restored = state[record.key]["processes"]

    def forget_processes(self) -> None:
        for record in self._records.values():
            record.restored = None

    def _processes_of(self, loader: Any, record: _Record) -> _Processes | None:
        """None in the middle of a pass: a resume starts that pass again, and brings the processes along."""
        iterator = vars(loader).get("_iterator")
        last: Pass | None = getattr(iterator, _PASS, None)
        if record.restored is not None or iterator is None or last is None or last.is_open:
            return record.restored
        return _Processes(seed=iterator._base_seed, states=last.last_states(iterator))

    def carry_on_from(self, earlier: "Loaders") -> None:
        """A loader may serve several runs, and its processes may still be owed what a resume has restored."""
        self._records = earlier._records
        self.rename({})

    def unhook(self) -> None:
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def _hook_in(self) -> None:
        hooks: list[tuple[type, str, Callable[..., Any]]] = [
            (DataLoader, "__init__", self._make_loader),
            (DataLoader, "__iter__", self._begin_pass),
            (_BaseDataLoaderIter, "__init__", self._make_iterator),
        ]
        replaced = [each[:2] for each in hooks] + [
            (_BaseDataLoaderIter, "_next_index"),
            (_BaseDataLoaderIter, "__next__"),
        ]
        self._originals = [(owner, name, getattr(owner, name)) for owner, name in replaced]
        for owner, name, hook in hooks:
            setattr(owner, name, _hooked(getattr(owner, name), hook))
        # These run in every step, where passing `*arguments` on costs microseconds.
        iterator: Any = _BaseDataLoaderIter
        next_index, next_batch = iterator._next_index, iterator.__next__
        iterator._next_index = lambda each: self._next_index(next_index, each)
        iterator.__next__ = lambda each: self._next_batch(next_batch, each)

    @property
    def _is_training_thread(self) -> bool:
        return threading.get_ident() == self._thread[1] and os.getpid() == self._thread[0]

    def _make_loader(self, original: Callable[..., None], loader: Any, *arguments: Any, **options: Any) -> None:
        original(loader, *arguments, **options)
        if self._is_training_thread and (where := self._where()) is not None:
            self._born = where, self._born[1] + 1 if self._born[0] == where else 1
            self._records[loader] = _Record(f"made at {where} {self._born[1]}")

    def _begin_pass(self, original: Callable[[Any], Any], loader: Any) -> Any:
        if not self._is_training_thread:
            return original(loader)
        record, persistent = self._records.setdefault(loader, _Record()), loader._iterator
        last: Pass | None = getattr(persistent, _PASS, None)
        states = record.restored["states"] if record.restored else last.last_states(persistent) if last else {}
        this = Pass(loader, record.key, states, self.safe_points)
        if persistent is not None:
            setattr(persistent, _PASS, this)
        self._starting = loader, this
        forks_for_good = persistent is None and loader.persistent_workers
        try:
            with record.attributes_of(loader).as_first_forked() if forks_for_good else contextlib.nullcontext():
                return original(loader)
        finally:
            self._starting = record.restored = None

    def _make_iterator(self, original: Callable[[Any, Any], None], iterator: Any, loader: Any) -> None:
        if self._starting is None or self._starting[0] is not loader:
            original(iterator, loader)
            return
        setattr(iterator, _PASS, self._starting[1])
        if (restored := self._records[loader].restored) is None:
            original(iterator, loader)
            return
        # The first attempt has drawn this loader's seed long ago.
        generators = {**randomness.default_generators(), **loader_parts.generators_in(loader)}
        before = randomness.read(generators)
        original(iterator, loader)
        randomness.write(before, generators)
        iterator._base_seed = restored["seed"]

    def _next_index(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        this: Pass | None = getattr(iterator, _PASS, None)
        return original(iterator) if this is None else this.next_index(iterator._sampler_iter)

    def _next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        this: Pass | None = getattr(iterator, _PASS, None)
        if self._is_training_thread:
            if this is None:  # it is from before `protect`. Its batches are read as they are
                this = vars(iterator).setdefault(_EARLIER_PASS, Pass(None, None, {}, self.safe_points))
                self._on_read(this)
                this.batches_given += 1
                return original(iterator)
            self._on_read(this)
            if not this.batches_given:
                self._forget_restored(iterator)
        return original(iterator) if this is None else this.next_batch(original, iterator)

    def _forget_restored(self, iterator: Any) -> None:
        """That state was saved in case this pass is never read. Now the processes go on from where they are."""
        for loader, record in list(self._records.items()):
            if vars(loader).get("_iterator") is iterator:
                record.restored = None


def _hooked(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    return method
