"""Computes a checksum, or digest, of each tensor and value of the replicated state, to show where ranks differ.

Every snapshot waits for these digests. So each tensor is read only once, on its own device and at the speed of memory,
and any single changed bit is still found for certain. We do not use `checksums.py` here because it is slower, and it
cannot be made faster by changing its sums, since checkpoints store those.
"""

import collections
import numbers
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ddpjob.state import layout, weights
from ddpjob.state.keys import Key, Kind

# A tensor is summed up in this many columns of 8 bytes. Changes in different columns cannot cancel out.
_COLUMNS = 128
_ROW_BYTES = 8 * _COLUMNS
# A CPU is much quicker at first adding a few long bands of rows, which gives the same sums.
_BANDS, _BAND_ROWS, _BLOCKS_AT_ONCE = 8, 64, 8
# In the order in which a difference is named. A loader's state and the order of DDP's buckets are ours.
COMPARED = (Kind.MODEL, Kind.SCHEDULER, Kind.OPTIMIZER, Kind.SCALER, Kind.REGISTERED)

Values = Iterator[tuple[str, Any]]


def digests_of(objects: Mapping[Key, Any], left_out: Collection[Key] = ()) -> dict[tuple[str, str], int]:
    """By the object's key, as text, and the name of the value in it."""
    digests: dict[tuple[str, str], int] = {}
    tensors: dict[tuple[str, str], torch.Tensor] = {}
    for key in (key for kind in COMPARED for key in objects if key.kind is kind and key not in left_out):
        for name, value in _values_of(key, objects):
            if isinstance(value, torch.Tensor):
                digests[str(key), name], tensors[str(key), name] = 0, value
            else:
                digests[str(key), name] = zlib.crc32(repr(value).encode())
    return digests | dict(zip(tensors, _digest_each(list(tensors.values())), strict=True))


def steady_tensors(objects: Mapping[Key, Any]) -> list[torch.Tensor]:
    """The trained weights and the optimizers' state. All of them are compared, and all ranks list them alike."""
    keys = (key for key in objects if key.kind in (Kind.MODEL, Kind.OPTIMIZER))
    return [value for key in keys for _, value in _values_of(key, objects) if isinstance(value, torch.Tensor)]


def settings_of(objects: Mapping[Key, Any]) -> dict[tuple[str, str], int]:
    """As `digests_of`, for optimizers and schedulers, and without the state that an optimizer has for a parameter."""
    states = {key: _settings_in(item) for key, item in objects.items()}
    values = ((str(key), name, value) for key, state in states.items() for name, value in _leaves(state, ""))
    return {
        (key, name): digest_of([value]) if isinstance(value, torch.Tensor) else zlib.crc32(repr(value).encode())
        for key, name, value in values
    }


def digest_of(tensors: Sequence[torch.Tensor]) -> int:
    """The same for a copy on other devices."""
    return zlib.crc32(repr(_digest_each([each for each in tensors if each.numel()])).encode())


def bytes_in(state: Any) -> int:
    return sum(value.nbytes for _, value in _leaves(state, "") if isinstance(value, torch.Tensor))


def _digest_each(tensors: Sequence[torch.Tensor]) -> list[int]:
    folded: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    for index, tensor in enumerate(tensors):
        folded[tensor.device][index] = _fold(tensor)
    digests = [0] * len(tensors)
    for rows in folded.values():
        data, start = memoryview(layout.as_bytes(torch.cat(list(rows.values())))), 0  # one wait for each GPU
        for index, row in rows.items():
            digests[index] = zlib.crc32(data[start : start + row.numel()])
            start += row.numel()
    return digests


def _settings_in(item: Any) -> Any:
    if not isinstance(item, Optimizer):
        return item.state_dict()
    return {"param_groups": [{**group, "params": None} for group in item.param_groups]}


def _values_of(key: Key, objects: Mapping[Key, Any]) -> Values:
    item = objects[key]
    if key.kind is Kind.MODEL:
        # Not a moving average that one rank keeps, and no buffers: those may differ in a script that is right.
        optimizers = [each for other, each in objects.items() if other.kind is Kind.OPTIMIZER]
        held = {id(each) for optimizer in optimizers for each in weights.parameters_of(optimizer)}
        for name, parameter in weights.own_parameters(item).items():
            is_trained = parameter.requires_grad and (id(parameter) in held or not optimizers)
            if is_trained or any(optimizer.state.get(parameter) for optimizer in optimizers):
                yield from _leaves(parameter, name)
    elif key.kind is Kind.OPTIMIZER:
        yield from _optimizer_values(item)
    elif isinstance(item, torch.nn.Module):
        # Batch norm's statistics come from each rank's own batches, and rank 0's count.
        statistics = {
            id(buffer)
            for module in item.modules()
            if hasattr(module, "track_running_stats")
            for buffer in module.buffers(recurse=False)
        }
        yield from (each for each in _leaves(item.state_dict(keep_vars=True), "") if id(each[1]) not in statistics)
    else:
        yield from _leaves(item.state_dict(), "")


def _optimizer_values(optimizer: Optimizer) -> Values:
    for index, group in enumerate(optimizer.param_groups):
        yield from _leaves({name: value for name, value in group.items() if name != "params"}, f"param_groups.{index}")
    for index, parameter in enumerate(weights.parameters_of(optimizer)):
        yield from _leaves(optimizer.state.get(parameter, {}), f"state.{index}")


def _leaves(value: Any, path: str) -> Values:
    """Passes over what has no bytes of its own to compare, such as a function or a sparse tensor."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor or issubclass(type(value), torch.nn.Parameter)
        if is_plain and layout.can_hold(value) and not value.is_meta and value.numel():
            yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}.{name}" if path else str(name))
    elif isinstance(value, numbers.Real):  # a resume gives a Python number for one of NumPy's
        yield path, int(value) if isinstance(value, numbers.Integral) else float(value)
    elif value is None or isinstance(value, str):
        yield path, value


def _fold(tensor: torch.Tensor) -> torch.Tensor:
    """At most two rows of bytes."""
    flat = tensor.detach().contiguous().view(-1)
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single value may have any stride
    if data.numel() <= 2 * _ROW_BYTES:
        return data
    if data.storage_offset() % 8 or data.data_ptr() % 8:
        data = data.clone()
    end = data.numel() // _ROW_BYTES * _ROW_BYTES
    rows = data[:end].view(torch.int64).view(-1, _COLUMNS)
    if rows.is_cpu and (blocks := len(rows) // (_BANDS * _BAND_ROWS)):
        banded, rest = rows.tensor_split([blocks * _BANDS * _BAND_ROWS])
        pieces = banded.view(blocks, _BANDS, -1).split(_BLOCKS_AT_ONCE)
        rows = torch.cat([*(each.sum(1).view(-1, _COLUMNS).sum(0, keepdim=True) for each in pieces), rest])
    sums = rows.sum(0).view(torch.uint8)
    return sums if end == data.numel() else torch.cat([sums, data[end:]])
