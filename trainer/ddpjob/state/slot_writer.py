"""Copies a capture into a slot."""

import mmap
import time
from collections.abc import Sequence

import torch

from ddpjob.linux import cgroup
from ddpjob.snapshots.slots import HEADER_BYTES, Slot, newest
from ddpjob.state import layout
from ddpjob.state.capture import Capture
from ddpjob.state.pinning import PinnedCopier

# Training needs room to breathe as well.
USABLE_MEMORY = 0.8
_ROOM_FOR_REST = 65536


class NoRoom(Exception):
    pass


class SlotWriter:
    """Keeps its views into the slots for as long as the state keeps its shape."""

    def __init__(self, slots: Sequence[Slot], device: torch.device, checks_room: bool = True) -> None:
        self.slots = slots
        self._checks_room = checks_room
        # Its copy has no label yet, and must not be overwritten.
        self.reserved: Slot | None = None
        self._from_gpu = PinnedCopier(device) if device.type == "cuda" else None
        # Spent on mapping memory, which later copies do not repeat.
        self.set_up_seconds = 0.0
        self._shape: object = None
        self._layouts: dict[str, layout.Layout] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        self._rest_offset = self._size = 0
        self._views: dict[Slot, list[torch.Tensor]] = {}

    def free_slot(self, evict_newest: bool = True) -> Slot | None:
        last = newest(self.slots)
        others = [slot for slot in self.slots if slot is not self.reserved]  # first, since a release pins it
        free = sorted((slot for slot in others if not slot.pinned), key=lambda slot: slot is last)
        return free[0] if free and (evict_newest or free[0] is not last) else None

    def copy(self, state: Capture, slot: Slot) -> dict[str, tuple[int, int]]:
        """Leaves the slot unpublished, and returns each file's offset and size."""
        shape = [(key, tensor.dtype, tensor.shape) for file in state.tensors.values() for key, tensor in file.items()]
        started = time.perf_counter()
        if shape != self._shape or self._rest_offset + len(state.rest) + len(state.frozen_list) > self._size:
            self._arrange(state)
            self._shape = shape
        slot.clear()
        if slot not in self._views:
            self._views[slot] = self._map(state, slot)
        self.set_up_seconds = time.perf_counter() - started + state.set_up_seconds
        sources = (tensor for file in state.tensors.values() for tensor in file.values())
        pairs = zip(self._views[slot], sources, strict=True)
        if self._from_gpu is not None:
            self._from_gpu.copy(pairs)
        else:
            for view, tensor in pairs:
                view.copy_(tensor)
        spans, offset = dict(self._spans), self._rest_offset
        for name, data in state.small_files.items():
            spans[name] = offset, len(data)
            offset += slot.write(data, offset)
        return spans

    def unmap(self) -> None:
        if self._from_gpu is not None:
            self._from_gpu.unpin_all()
        self._views.clear()

    def _arrange(self, state: Capture) -> None:
        self.unmap()
        self._layouts = {name: layout.lay_out(tensors) for name, tensors in state.tensors.items()}
        self._spans, offset = {}, HEADER_BYTES
        for name, each in self._layouts.items():
            self._spans[name] = offset, each.size
            offset = layout.aligned(offset + each.size)
        self._rest_offset, self._size = offset, offset + 2 * len(state.rest) + _ROOM_FOR_REST
        missing = sum(max(0, self._size - slot.size) for slot in self.slots)
        available = cgroup.available_bytes() if missing and self._checks_room else None
        needs = f"two snapshots need {2 * self._size / 2**20:.0f} MiB"
        if available is not None and missing > USABLE_MEMORY * available:
            raise NoRoom(f"{needs}, and {available / 2**20:.0f} MiB of memory is free")
        try:
            for slot in self.slots:
                slot.reserve(self._size)
        except OSError as error:
            raise NoRoom(f"{needs}: {error.strerror}") from None

    def _map(self, state: Capture, slot: Slot) -> list[torch.Tensor]:
        memory = memoryview(mmap.mmap(slot.file, self._size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))
        if self._from_gpu is not None:
            self._from_gpu.pin(memory)
        views = []
        for name, tensors in state.tensors.items():
            each, file = self._layouts[name], memory[self._spans[name][0] :]
            file[: len(each.header)] = each.header
            with torch.inference_mode(False):  # a view made under inference mode could not be written outside it
                views += [each.entries[key].view(file) for key in tensors]
        return views
