"""Fetches a prepared loader's batches in subprocesses, for a `DataLoader` with `num_workers`.

A persistent process keeps its own copy of the dataset, which would miss the script's later changes and be lost in a
fault. So we replace the processes when the script changes the dataset, and have them send their own changes back with
the batches.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpjob.frontends.loop.data.fetch import Fetch, Request, fetching_parts
from ddpjob.frontends.loop.data.order import as_list
from ddpjob.frontends.rewind import data_state
from ddpjob.frontends.rewind.data_state import Changes, DataState, Digest, FetchWatch
from ddpjob.session.group import Group


class ProcessStates:
    """Persistent processes hold a copy of the dataset, so they are replaced when the script has changed it.

    What reading changes in that copy comes back with the batches. It outlives them, and a resume.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._original = loader
        self._loader: DataLoader[Any] | None = None
        self._dataset = DataState(fetching_parts(loader), 0)
        self._copied: dict[str, Digest] = {}
        # By process, as text.
        self._states: dict[int, str] = {}

    def keep(self, number: int, state: str) -> None:
        if self._original.persistent_workers:
            self._states[number] = state

    def states(self) -> dict[int, str]:
        """For the next pass. Where the script has set an attribute, its value counts."""
        if self._original.persistent_workers and (now := self._dataset.digests()) != self._copied:
            for number, text in self._states.items():
                state: Changes = data_state.from_text(text)
                kept = {path: each for path, each in state.items() if now.get(path) == self._copied.get(path)}
                self._states[number] = data_state.as_text(kept)
            self._loader, self._copied = None, now
        return dict(self._states)

    def set_states(self, states: dict[int, str]) -> None:
        if self._original.persistent_workers:
            self._loader, self._copied = None, self._dataset.digests()
            self._states = {number: text for number, text in states.items() if number < self._original.num_workers}


class Processes(ProcessStates):
    def __init__(self, loader: DataLoader[Any], group: Group, fetch: Fetch) -> None:
        super().__init__(loader)
        self.have_state = False
        self._group, self._fetch = group, fetch
        self._errands = _Errands()
        self._is_in_pass = False

    def fetch_all(self, requests: Iterator[Request]) -> Iterator[Any]:
        original = self._original
        states = self.states()
        if self._loader is None or (self.have_state and self._is_in_pass):  # they have read ahead
            self._loader = loader_like(
                original,
                self._group,
                DatasetProxy(original.dataset, _Runner(self._fetch, fetching_parts(original))),
                sampler=self._errands,
                num_workers=original.num_workers,
                persistent_workers=original.persistent_workers,
            )
        self._is_in_pass = True
        self._errands.current = (
            _Errand(request._replace(indices=as_list(request.indices)), states.get(number))
            for number, request in enumerate(requests)
        )
        return self._batches(iter(self._loader))

    def _batches(self, answers: Iterator[Any]) -> Iterator[Any]:
        for number, (batch, state) in zip(itertools.cycle(range(self._original.num_workers)), answers):
            self.have_state |= state is not None
            if state is not None:
                self.keep(number, state)
            yield batch
        self._is_in_pass = False


class _Errand(NamedTuple):
    request: Request
    # For the process to take on first.
    state: str | None


class _Errands:
    """A sampler whose content changes with each pass, so that persistent loader processes can stay."""

    def __init__(self) -> None:
        self.current: Iterator[_Errand] = iter(())

    def __iter__(self) -> Iterator[_Errand]:
        return self.current


class _Runner:
    """In a loader process."""

    def __init__(self, fetch: Fetch, parts: dict[str, object]) -> None:
        self._fetch, self._parts = fetch, parts
        self._watch: FetchWatch | None = None

    def __call__(self, errand: _Errand) -> tuple[Any, str | None]:
        watch = self._watch = self._watch or FetchWatch(self._parts)  # after `worker_init_fn`
        if errand.state is not None:
            watch.state.put(data_state.from_text(errand.state))
            watch.has_changed = True
        watch.before_fetch()
        batch = self._fetch(errand.request)
        watch.after_fetch()
        return batch, data_state.as_text(watch.state.changes()) if watch.has_changed else None


class _Proxy:
    """What a loader process holds. Through it, `get_worker_info().dataset` still reads and sets the user's dataset."""

    def __init__(self, dataset: Any, read: Any) -> None:
        vars(self).update(_ddpjob_dataset=dataset, _ddpjob_read=read)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_ddpjob_")):
            raise AttributeError(name)
        return getattr(self._ddpjob_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ddpjob_dataset, name, value)


class DatasetProxy(_Proxy):
    def __getitem__(self, request: Any) -> Any:
        return self._ddpjob_read(request)


class StreamProxy(_Proxy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self._ddpjob_read()


def _unchanged(batch: Any) -> Any:
    return batch


def loader_like(loader: DataLoader[Any], group: Group, dataset: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        pin_memory=loader.pin_memory and group.device.type == "cuda",
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(),  # or starting a pass would draw from the script's
        **options,
    )
