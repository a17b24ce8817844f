"""Writes a captured state into a slot, the shared memory that holds one snapshot.

It arranges the bytes as a checkpoint's files, so that the agent, which has no torch, can write them to storage as they
are.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ddpjob.linux import cgroup
from ddpjob.snapshots.slots import HEADER_BYTES, Slot, newest
from ddpjob.state import layout
from ddpjob.state.capture import Capture
from ddpjob.state.slot_memory import SlotMemory

# Training needs room to breathe as well.
USABLE_MEMORY = 0.8
_ROOM_FOR_REST = 65536

Spans = dict[str, tuple[int, int]]


class NoRoom(Exception):
    pass


class Target(NamedTuple):
    """A live tensor, and its place in a slot."""

    tensor: torch.Tensor
    view: torch.Tensor
    offset: int


class SlotWriter:
    """Keeps its views into the slots for as long as the state keeps its shape."""

    def __init__(self, slots: Sequence[Slot], device: torch.device, checks_room: bool = True) -> None:
        self.slots = slots
        self.memory = SlotMemory(slots, device)
        self._checks_room = checks_room
        # Its copy has no label yet, and must not be overwritten.
        self.reserved: Slot | None = None
        # Since `begin_timing`: the time for work that later copies do not repeat, and whether `puts_off` has said so.
        self.set_up_seconds = 0.0
        self.has_put_off = False
        self._shape: object = None
        self._layouts: dict[str, layout.Layout] = {}
        self._spans: Spans = {}
        self._rest_offset = 0
        self._places: dict[Slot, tuple[memoryview, list[tuple[torch.Tensor, int]]]] = {}

    def free_slot(self, evict_newest: bool = True) -> Slot | None:
        last = newest(self.slots)
        others = [slot for slot in self.slots if slot is not self.reserved]  # first, since a release pins it
        free = sorted((slot for slot in others if not slot.pinned), key=lambda slot: slot is last)
        return free[0] if free and (evict_newest or free[0] is not last) else None

    def puts_off(self, state: Capture) -> bool:
        """For a snapshot that can wait. True while room for it is being made beside the training."""
        started = time.perf_counter()
        self._arrange(state, beside=True)
        self.has_put_off, self.set_up_seconds = self.memory.is_growing, time.perf_counter() - started
        return self.has_put_off

    def copy(self, state: Capture, slot: Slot) -> Spans:
        """Leaves the slot unpublished, and returns each file's offset and size."""
        spans, targets = self.open(state, slot)
        self.memory.transfer((each.view, each.tensor) for each in targets)
        return spans

    def open(self, state: Capture, slot: Slot) -> tuple[Spans, list[Target]]:
        """Like `copy`, but leaves the tensors to the caller."""
        started = time.perf_counter()
        self._arrange(state, beside=False)
        try:
            memory = self.memory.of(slot)
        except OSError as error:
            raise self._no_room(error) from None
        slot.clear()
        if slot not in self._places or self._places[slot][0] is not memory:
            self._places[slot] = memory, self._lay_out(state, memory)
        self.set_up_seconds += time.perf_counter() - started + state.set_up_seconds
        spans, offset = dict(self._spans), self._rest_offset
        for name, data in state.small_files.items():
            spans[name] = offset, len(data)
            offset += slot.write(data, offset)
        sources = (tensor for file in state.tensors.values() for tensor in file.values())
        return spans, [Target(tensor, *place) for tensor, place in zip(sources, self._places[slot][1], strict=True)]

    def begin_timing(self) -> None:
        self.set_up_seconds, self.has_put_off = 0.0, False

    def unmap(self) -> None:
        self._places.clear()
        self.memory.unmap()

    def _arrange(self, state: Capture, beside: bool) -> None:
        shape = [(key, tensor.dtype, tensor.shape) for file in state.tensors.values() for key, tensor in file.items()]
        if shape != self._shape:
            self._places.clear()
            self._layouts = {name: layout.lay_out(tensors) for name, tensors in state.tensors.items()}
            self._spans, offset = {}, HEADER_BYTES
            for name, each in self._layouts.items():
                self._spans[name] = offset, each.size
                offset = layout.aligned(offset + each.size)
            self._shape, self._rest_offset = shape, offset
        if (end := self._rest_offset + len(state.rest) + len(state.frozen_list)) > self.memory.size:
            self._grow(end + len(state.rest) + _ROOM_FOR_REST, beside)

    def _grow(self, size: int, beside: bool) -> None:
        try:
            self.unmap()
            missing = sum(max(0, size - slot.size) for slot in self.slots)
            available = cgroup.available_bytes() if missing and self._checks_room else None
            if available is not None and missing > USABLE_MEMORY * available:
                raise NoRoom(f"{_needs(size)}, and {available / 2**20:.0f} MiB of memory is free")
            self.memory.grow(size, beside)
        except OSError as error:
            raise self._no_room(error) from None

    def _no_room(self, error: OSError) -> NoRoom:
        return NoRoom(f"{_needs(self.memory.size)}: {error.strerror}")

    def _lay_out(self, state: Capture, memory: memoryview) -> list[tuple[torch.Tensor, int]]:
        places = []
        for name, tensors in state.tensors.items():
            each, start = self._layouts[name], self._spans[name][0]
            file = memory[start:]
            file[: len(each.header)] = each.header
            with torch.inference_mode(False):  # a view made under inference mode could not be written outside it
                places += [(each.entries[key].view(file), start + each.entries[key].offset) for key in tensors]
        return places


def _needs(size: int) -> str:
    return f"two snapshots need {2 * size / 2**20:.0f} MiB"
