"""An epoch's order of samples: the same on every rank, and a function of the seed and the epoch alone."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.session.group import Group

Indices = Sequence[Any] | torch.Tensor


def batching_of(loader: DataLoader[Any]) -> BatchSampler:
    batching = loader.batch_sampler
    if batching is None:
        raise Error("a loader with batch_size=None cannot be split over workers. Give it a batch_size.")
    if type(batching) is not BatchSampler:
        raise Error(
            f"the batch sampler {type(batching).__name__} cannot be split over workers. "
            "Give the loader a batch_size, and a sampler that yields the samples in the order that you want."
        )
    return batching


class Order:
    def __init__(self, sampler: Any, group: Group) -> None:
        self._sampler = sampler
        self._group = group
        self._shuffle: bool | None = None
        if type(sampler) is DistributedSampler:
            self.length, self._shuffle = len(sampler.dataset), sampler.shuffle  # type: ignore[arg-type]
            return
        if not hasattr(sampler, "__len__"):
            raise Error(f"the sampler {type(sampler).__name__} has no length. Give it a __len__.")
        self.length = len(sampler)
        if type(sampler) is SequentialSampler:
            self._shuffle = False
        elif type(sampler) is RandomSampler and not sampler.replacement and self.length == len(sampler.data_source):
            self._shuffle = True

    def of_epoch(self, key: seeds.Key, epoch: int) -> Indices:
        """Collective for a sampler that we do not know."""
        if self._shuffle is None:
            return self._ask_sampler(key, epoch)
        if self._shuffle:
            return torch.randperm(self.length, generator=torch.Generator().manual_seed(seeds.derive(*key, "order")))
        return range(self.length)

    def _ask_sampler(self, key: seeds.Key, epoch: int) -> list[Any]:
        seed = seeds.seed_host(*key, "order")
        if isinstance(generator := getattr(self._sampler, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        order = list(self._sampler)
        if len(set(self._group.exchange(fingerprint(order)))) > 1:
            raise Error(
                f"the sampler {type(self._sampler).__name__} gives each rank another order. ddpjob splits the "
                "samples itself: make the sampler yield all of them, the same on every rank."
            )
        return order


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
