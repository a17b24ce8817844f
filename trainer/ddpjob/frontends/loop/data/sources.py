"""Reads the batches of a user's DataLoader for one rank, from any position."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.order import Indices, Order, batching_of, fingerprint
from ddpjob.frontends.loop.data.plan import Share, Split
from ddpjob.session.group import Group

Batches = Iterator[tuple[Share, Any]]


@dataclass(frozen=True)
class Pass:
    """One reading of a dataset."""

    split: Split
    # All random state of the pass derives from this.
    key: seeds.Key
    epoch: int
    training: bool
    position: int = 0


def source_for(loader: DataLoader[Any], group: Group) -> "IndexedSource | StreamSource":
    return (StreamSource if isinstance(loader.dataset, IterableDataset) else IndexedSource)(loader, group)


class IndexedSource:
    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        self._order = Order(batching_of(loader).sampler, group)
        self.length: int | None = self._order.length
        self._fetch = _Fetch(loader.dataset, loader.collate_fn)
        self._requests = _Requests()
        self._processes = None
        if loader.num_workers and not self._fetch.indexes_whole_batches:
            self._processes = _loader_like(
                loader,
                group,
                _DatasetProxy(loader.dataset, self._fetch),
                sampler=self._requests,
                num_workers=loader.num_workers,
                persistent_workers=loader.persistent_workers,
            )

    def batches(self, reading: Pass) -> Batches:
        order = self._order.of_epoch(reading.key, reading.epoch)
        split = reading.split
        plan = (
            split.training_shares(len(order), reading.position)
            if reading.training
            else split.evaluation_shares(len(order))
        )
        shares, ahead = itertools.tee(plan)
        requests = (_Request(order[share.start : share.stop], reading.key, share.start) for share in ahead)
        if self._processes is None:
            return zip(shares, map(self._fetch, requests), strict=True)
        self._requests.current = (request._replace(indices=_as_list(request.indices)) for request in requests)
        return zip(shares, self._processes, strict=True)


class StreamSource:
    """Every rank reads the whole stream, in one process, and keeps its part. A resume reads up to the cursor again."""

    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        self.length: int | None = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        self._loader = loader
        self._group = group

    def batches(self, reading: Pass) -> Batches:
        dataset = self._loader.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(reading.epoch)
        stream = _StreamProxy(dataset, _Deal(dataset, self._loader.collate_fn, reading))
        items = iter(
            _loader_like(self._loader, self._group, stream, num_workers=1) if self._loader.num_workers else stream
        )
        if len(set(self._group.exchange(next(items)))) > 1:
            raise Error(
                f"the dataset {type(dataset).__name__} yields other samples on each rank. ddpjob splits the "
                "stream itself: make the dataset yield all samples, the same on every rank."
            )
        for item in items:
            if isinstance(item, Error):  # sent, not raised, since a loader process would wrap it
                raise item
            yield item[0], item[1]


class _Request(NamedTuple):
    indices: Indices
    key: seeds.Key
    position: int


class _Requests:
    """A sampler whose content changes with each pass, so that persistent loader processes can stay."""

    def __init__(self) -> None:
        self.current: Iterator[_Request] = iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.current


class _Fetch:
    def __init__(self, dataset: Any, collate: Any) -> None:
        self._subsets = []
        while type(dataset) is Subset:
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        self._dataset = dataset
        self._collate = collate
        self._draws_nothing = type(dataset) is TensorDataset
        self.indexes_whole_batches = self._draws_nothing and collate is default_collate

    def __call__(self, request: _Request) -> Any:
        indices = request.indices
        for subset in self._subsets:
            indices = [subset[index] for index in _as_list(indices)]
        if self.indexes_whole_batches:
            rows = torch.as_tensor(indices)
            return [tensor[rows] for tensor in self._dataset.tensors]
        if self._draws_nothing or getattr(self._dataset, "__getitems__", None):
            seeds.seed_host(*request.key, request.position)
            if self._draws_nothing:
                return self._collate([self._dataset[index] for index in _as_list(indices)])
            return self._collate(self._dataset.__getitems__(_as_list(indices)))
        samples = []
        for position, index in enumerate(_as_list(indices), request.position):
            seeds.seed_host(*request.key, position)
            samples.append(self._dataset[index])
        return self._collate(samples)


class _Deal:
    """Yields a fingerprint of the stream's start, and then this rank's batches."""

    def __init__(self, dataset: Any, collate: Any, reading: Pass) -> None:
        self._dataset = dataset
        self._collate = collate
        self._reading = reading

    def __call__(self) -> Iterator[Any]:
        reading, split = self._reading, self._reading.split
        samples, start = self._samples(), reading.position
        skipped = sum(1 for _ in itertools.islice(samples, start))
        size = split.global_batch_size if reading.training else split.batch_size
        chunk = list(itertools.islice(samples, size))
        yield fingerprint(chunk[:8])
        if skipped < start:
            yield Error(
                f"the dataset ends after {skipped} samples, but the run had got to sample {start} of this epoch. "
                "Resume with the same data, or start a new run from these weights with initFrom."
            )
        while chunk:
            for share in self._shares(start, len(chunk)):
                seeds.seed_host(*reading.key, "collate", share.start)
                yield share, self._collate(chunk[share.start - start : share.stop - start])
            start += len(chunk)
            chunk = list(itertools.islice(samples, size))

    def _shares(self, start: int, count: int) -> list[Share]:
        split = self._reading.split
        if self._reading.training:
            return list(split.shares_of_step(start, count))
        index = start // split.batch_size
        ours = index % split.world_size == split.rank and (count == split.batch_size or not split.drop_last)
        return [Share(start, start + count)] if ours else []

    def _samples(self) -> Iterator[Any]:
        seeds.seed_host(*self._reading.key, "order")
        stream = iter(self._dataset)
        for position in itertools.count():
            seeds.seed_host(*self._reading.key, position)
            try:
                yield next(stream)
            except StopIteration:
                return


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


class _DatasetProxy(_Proxy):
    def __getitem__(self, request: _Request) -> Any:
        return self._ddpjob_read(request)


class _StreamProxy(_Proxy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self._ddpjob_read()


def _as_list(indices: Indices) -> list[Any]:
    return indices.tolist() if isinstance(indices, torch.Tensor) else list(indices)


def _unchanged(batch: Any) -> Any:
    return batch


def _loader_like(loader: DataLoader[Any], group: Group, dataset: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        pin_memory=group.device.type == "cuda",
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(),  # or starting a pass would draw from the script's
        **options,
    )
