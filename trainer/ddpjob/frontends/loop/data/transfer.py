"""Moves nested batches to a GPU, one batch ahead of the step that uses them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from ddpjob.frontends.loop.data.sources import Batches


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuilds `value` with the same types of containers. The original is left as it is."""
    if isinstance(value, MutableMapping):
        rebuilt: Any = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = map_leaves(item, change)
        return rebuilt
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make") and not hasattr(value, "to"):
        return value._make(map_leaves(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        rebuilt = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(rebuilt, field.name, map_leaves(getattr(value, field.name), change))
        return rebuilt
    return change(value)


def on_device(batches: Batches, device: torch.device, pins: bool) -> Batches:
    return batches if device.type == "cpu" else _copied_ahead(batches, device, pins)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, since the allocator keeps memory apart for each stream."""
    return torch.cuda.Stream(device)


def _copied_ahead(batches: Batches, device: torch.device, pins: bool) -> Batches:
    side_stream = _side_stream(device)

    def send(leaf: Any) -> Any:
        if _is_dense(leaf) and leaf.is_cpu:
            return (leaf.contiguous().pin_memory() if pins else leaf).to(device, non_blocking=True)
        return leaf

    def receive(leaf: Any) -> Any:
        if _is_dense(leaf) and leaf.device == device:
            leaf.record_stream(torch.cuda.current_stream(device))  # or its memory is reused while a step reads it
            return leaf
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    def start_next() -> Any:
        if (item := next(batches, None)) is None:
            return None
        with torch.cuda.stream(side_stream):
            return item[0], map_leaves(item[1], send), side_stream.record_event()

    coming = start_next()
    while coming is not None:
        share, batch, copied = coming
        coming = start_next()
        torch.cuda.current_stream(device).wait_event(copied)
        yield share, map_leaves(batch, receive)


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested
