"""Checks that all ranks have given `run.prepare` the same data, and raises an error if they have not.

ddpjob gives each rank only a part of that rank's loader. If the script had split the data over the ranks already, the
other parts would never be trained on.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.order import SHARDED_ADVICE, batch_size_of, fingerprint
from ddpjob.frontends.loop.data.processes import DatasetProxy
from ddpjob.frontends.rewind import data_state, values
from ddpjob.session.group import Group
from ddpjob.state import randomness

PROBE_SECONDS = 60
_PROBED = 8
_MOST_FIELDS = 16

# A fingerprint, by the sample's index and the field's path. Text has "text" in front.
_Fields = dict[tuple[int, str], str]


class _Outline(NamedTuple):
    batch_size: int
    length: int | None
    # Of the attributes that have an entry for each sample, such as a list of files.
    columns: dict[str, int]


def refuse_different(loader: DataLoader[Any], group: Group, may_fetch: bool) -> None:
    """Collective. A stream and a sampler are compared when they are read."""
    dataset, name = loader.dataset, type(loader.dataset).__name__
    length = len(dataset) if isinstance(dataset, Sized) else None
    outlines: list[_Outline] = group.exchange(_Outline(batch_size_of(loader)[0], length, _columns(dataset, length)))
    first = outlines[0]
    for rank, other in enumerate(outlines):
        if other.batch_size != first.batch_size:
            _refuse(f"batch_size is {first.batch_size} on rank 0 and {other.batch_size} on rank {rank}")
        if other.length != first.length and not isinstance(dataset, IterableDataset):
            _refuse(f"the dataset {name} has {first.length} samples on rank 0 and {other.length} on rank {rank}")
    # With the same data behind them, samples can differ only by augmentation.
    has_same_columns = first.columns and all(each.columns == first.columns for each in outlines)
    if has_same_columns or not length or not may_fetch or isinstance(dataset, IterableDataset):
        return
    all_fields: list[_Fields] = group.exchange(_probe(loader, length))
    shared = sorted(set.intersection(*map(set, all_fields)))
    # Beside numbers, text may be a path that differs between nodes.
    for field in [each for each in shared if not all_fields[0][each].startswith("text")] or shared:
        for rank, fields in enumerate(all_fields):
            if fields[field] != all_fields[0][field]:
                _refuse(f"sample {field[0]} of the dataset {name} is another one on rank {rank} than on rank 0")


def _refuse(difference: str) -> None:
    raise Error(
        f"{difference}. ddpjob gives each rank its part of the loader, so some samples would never be used. Build the "
        f"same loader over all the data on every rank. {SHARDED_ADVICE}"
    )


def _columns(dataset: Any, length: int | None) -> dict[str, int]:
    attributes = data_state.DataState({"": dataset}, 0).attributes()
    found = {"": dataset, **{path: each.value for path, each in attributes.items() if each.owner is not None}}
    if isinstance(dataset, TensorDataset):
        found |= {str(index): each for index, each in enumerate(dataset.tensors)}
    columns = {path: each for path, each in found.items() if _entries_in(each) == length}
    if not all(map(_shows_content, columns.values())):
        return {}
    return {path: data_state.digest(each).content for path, each in columns.items()}


def _entries_in(value: Any) -> int:
    is_array = (isinstance(value, torch.Tensor) or values.is_numpy(value)) and value.ndim
    return len(value) if is_array or type(value) in (list, tuple, range) else -1


def _shows_content(column: Any) -> bool:
    """A digest knows objects by their type alone, and a range says nothing of the data that it indexes."""
    if isinstance(column, torch.Tensor):
        return column.is_cpu and column.is_contiguous() and (column.is_floating_point() or column.dim() > 1)
    if values.is_numpy(column):
        return column.dtype.kind not in "iu" or column.ndim > 1
    first = column[0] if len(column) else None
    return isinstance(first[0] if isinstance(first, list | tuple) and first else first, str | float)


def _probe(loader: DataLoader[Any], length: int) -> _Fields:
    """In a fork, since a fetch may draw, count or open a file, and the script must not see that."""
    read = _Probe(loader.dataset, length)
    if type(loader.dataset) in (TensorDataset, torch.Tensor, list, tuple, range):
        return {key: each for index in read.indices for key, each in read.fields_of(index).items()}
    forked: DataLoader[Any] = DataLoader(
        DatasetProxy(loader.dataset, read),  # type: ignore[arg-type]
        batch_size=None,
        sampler=[0],
        num_workers=1,
        timeout=PROBE_SECONDS,
        collate_fn=dict,
        worker_init_fn=loader.worker_init_fn if loader.num_workers else None,
        multiprocessing_context=loader.multiprocessing_context or "fork",
        generator=torch.Generator(),
    )
    with contextlib.suppress(Exception):  # a dataset that cannot be read this way says nothing
        return dict(*list(forked))
    return {}


class _Probe:
    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset = dataset
        self.indices = sorted({turn * (length - 1) // (_PROBED - 1) for turn in range(_PROBED)})

    def __call__(self, _: object) -> _Fields:
        """Leaves out a field that has ever differed between two fetches with the same random state."""
        attributes = data_state.DataState({"": self._dataset}, 0).attributes().values()
        generators = [each.value for each in attributes if randomness.is_generator(each.value)]
        rounds: list[_Fields] = [{}, {}]
        for index, fields in itertools.product(self.indices, rounds):
            seeds.seed_host("probe", index)
            for generator in generators:
                _seed(generator, index)
            fields |= self.fields_of(index)
        unsteady = {path for (index, path), each in rounds[0].items() if rounds[1].get((index, path)) != each}
        return {field: each for field, each in rounds[0].items() if field[1] not in unsteady}

    def fields_of(self, index: int) -> _Fields:
        whole = getattr(self._dataset, "__getitems__", None)
        sample = whole([index]) if whole else self._dataset[index]
        return {(index, path): "text" * isinstance(each, str) + fingerprint(each) for path, each in _fields(sample, "")}


def _fields(sample: Any, path: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(sample):
        sample = {field.name: getattr(sample, field.name, None) for field in dataclasses.fields(sample)}
    if isinstance(sample, Mapping | list | tuple) and len(sample) <= _MOST_FIELDS:
        for name, part in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
            yield from _fields(part, f"{path}.{name}")
    else:
        yield path, sample


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state
