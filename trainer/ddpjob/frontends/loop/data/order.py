"""Works out the order of the samples in one epoch.

The order depends only on the run's seed, the loop and the epoch, and on any state that the script's sampler has. So a
resume can work it out again, and it need not be saved.
"""

import hashlib
import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.session.group import Group

Indices = Sequence[Any] | torch.Tensor

SHARDED_ADVICE = "If each rank is meant to bring its own data, use run.prepare(loader, sharded=True)."
_MOST_BATCHES_WITHOUT_LENGTH = 2_000_000


def makes_own_batches(loader: DataLoader[Any]) -> bool:
    """Such batches cannot be cut, so they are dealt out whole. A position then counts batches, and not samples."""
    return type(loader.batch_sampler) is not BatchSampler


def batch_size_of(loader: DataLoader[Any]) -> tuple[int, bool]:
    """In positions, and whether a short batch is dropped."""
    batching = loader.batch_sampler
    return (batching.batch_size, batching.drop_last) if type(batching) is BatchSampler else (1, False)


def sampler_of(loader: DataLoader[Any]) -> Any:
    batching = loader.batch_sampler
    return batching.sampler if type(batching) is BatchSampler else loader.sampler if batching is None else batching


class Order:
    def __init__(self, loader: DataLoader[Any], group: Group, sharded: bool) -> None:
        self._sampler = sampler = sampler_of(loader)
        self._group, self._sharded = group, sharded
        self.has_batches = sampler is loader.batch_sampler
        # With `batch_size=None`, the sampler may give lists, with which the dataset is indexed.
        self._has_items = loader.batch_sampler is None
        self.length: int | None = None
        self._shuffle: bool | None = None
        if type(sampler) is DistributedSampler and not sharded:
            self.length, self._shuffle = len(sampler.dataset), sampler.shuffle  # type: ignore[arg-type]
            return
        if isinstance(sampler, Sized):
            self.length = len(sampler)
        elif not self.has_batches:
            raise Error(f"the sampler {type(sampler).__name__} has no length. Give it a __len__.")
        if type(sampler) is SequentialSampler:
            self._shuffle = False
        elif type(sampler) is RandomSampler and not sampler.replacement and self.length == len(sampler.data_source):
            self._shuffle = True

    def sizes_in(self, order: Indices) -> list[int] | None:
        """The samples at each position, where that is a whole batch and its size is known."""
        if self.has_batches or (self._has_items and type(order) is list and all(map(_is_batch, order))):
            return list(map(len, order))
        return None

    def at(self, order: Indices, start: int, stop: int) -> Indices:
        return order[start] if self.has_batches else order[start:stop]

    def of_epoch(self, key: seeds.Key, epoch: int) -> Indices:
        """Collective for a sampler that we do not know."""
        if self._shuffle is None:
            return self._ask_sampler(key, epoch)
        assert self.length is not None
        if self._shuffle:
            seed = seeds.derive(*key, "order", *([self._group.rank] if self._sharded else []))
            return torch.randperm(self.length, generator=torch.Generator().manual_seed(seed))
        return range(self.length)

    def _ask_sampler(self, key: seeds.Key, epoch: int) -> list[Any]:
        # The same seed on every rank: a sampler that shards by itself shuffles first, and then takes its part.
        seed, name = seeds.seed_host(*key, "order"), type(self._sampler).__name__
        inner: Any = getattr(self._sampler, "sampler", None) if self.has_batches or self._has_items else None
        for sampler in (self._sampler, inner):
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        order = self._read_batches() if self.has_batches else list(self._sampler)
        if not self._sharded and len(set(self._group.exchange(fingerprint(order)))) > 1:
            raise Error(
                f"the sampler {name} gives each rank another order. ddpjob splits the samples itself: make the "
                f"sampler yield all of them, the same on every rank. {SHARDED_ADVICE}"
            )
        return order

    def _read_batches(self) -> list[Any]:
        name, most = type(self._sampler).__name__, max(self.length or 0, _MOST_BATCHES_WITHOUT_LENGTH)
        batches = list(map(as_list, itertools.islice(self._sampler, most + 1)))
        if len(batches) > most:
            raise Error(
                f"the batch sampler {name} has not ended after {most} batches. Make it end with each epoch: "
                "run.steps(loader, n) reads on through as many epochs as it takes."
            )
        return [batch for batch in batches if batch]


def _is_batch(index: Any) -> bool:
    return isinstance(index, list | range) or getattr(index, "ndim", 0) == 1


def as_list(indices: Any) -> list[Any]:
    return indices.tolist() if isinstance(indices, torch.Tensor) else list(indices)


def fingerprint(value: Any) -> str:
    """Equal for equal data on different ranks. Objects that we cannot look into count by their type."""
    if hasattr(value, "tolist"):
        value = value.flatten()[:4096].tolist() if hasattr(value, "flatten") else value.tolist()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        text = repr([item if type(item) in (int, float) else fingerprint(item) for item in value])
    else:
        text = repr(value) if isinstance(value, str | bytes | int | float) else type(value).__name__
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
