"""Loads the samples for a list of indices, and collates them into a batch.

Before it reads from the dataset, it seeds the global generators from the samples' position in the epoch. So a random
augmentation comes out the same after a resume, whichever process loads the batch.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.order import Indices, as_list


class Request(NamedTuple):
    indices: Indices
    key: seeds.Key
    position: int


class Fetch:
    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset: Any = loader.dataset
        # With `batch_size=None` an index stands for a whole batch, and only the dataset knows what it means.
        self._has_items = loader.batch_sampler is None
        self._subsets = []
        while type(dataset) is Subset and not self._has_items:
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self._dataset = dataset
        self._collate = loader.collate_fn
        self._draws_nothing = type(dataset) is TensorDataset
        self.indexes_whole_batches = self._draws_nothing and self._collate is default_collate and not self._has_items
        # Fetching cannot change it.
        self.is_plain = type(dataset) in (TensorDataset, torch.Tensor, list, tuple, range)

    def __call__(self, request: Request) -> Any:
        indices = request.indices
        if self._has_items:
            seeds.seed_host(*request.key, request.position)
            return self._collate(self._dataset[as_list(indices)[0]])
        for subset in self._subsets:
            indices = [subset.indices[index] for index in as_list(indices)]
        if self.indexes_whole_batches:
            rows = torch.as_tensor(indices)
            return [tensor[rows] for tensor in self._dataset.tensors]
        if self._draws_nothing or getattr(self._dataset, "__getitems__", None):
            seeds.seed_host(*request.key, request.position)
            if self._draws_nothing:
                return self._collate([self._dataset[index] for index in as_list(indices)])
            return self._collate(self._dataset.__getitems__(as_list(indices)))
        samples = []
        for position, index in enumerate(as_list(indices), request.position):
            seeds.seed_host(*request.key, position)
            samples.append(self._dataset[index])
        return self._collate(samples)


def fetching_parts(loader: DataLoader[Any]) -> dict[str, object]:
    return {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
