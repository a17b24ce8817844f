"""Maps the slots, the shared memory that holds snapshots, into this process, and copies tensors into them.

Allocating and mapping a large slot is slow, so a thread can do that while training goes on.
"""

import mmap
from collections.abc import Iterable, Sequence

import torch

from ddpjob.linux.memory import populate
from ddpjob.snapshots.slots import Slot
from ddpjob.state.background import Task
from ddpjob.state.pinning import PinnedCopier

# A smaller slot is ready in a moment.
LARGE_BYTES = 2**25


class SlotMemory:
    def __init__(self, slots: Sequence[Slot], device: torch.device) -> None:
        # Of each slot's mapping.
        self.size = 0
        self._slots = slots
        self._device = device
        self._from_gpu = PinnedCopier(device) if device.type == "cuda" else None
        self._mapped: dict[Slot, memoryview] = {}
        self._task: Task | None = None

    @property
    def is_growing(self) -> bool:
        return self._task is not None and self._task.is_running

    def grow(self, size: int, beside: bool) -> None:
        """Raises OSError, or leaves that to `of`. Views of the earlier mappings must not be used any more."""
        self.unmap()
        self.size = size
        if beside and size >= LARGE_BYTES:
            self._task = Task("ddpjob-slots", self._map, self._device)
        else:
            self._map()

    def of(self, slot: Slot) -> memoryview:
        """Waits until it has grown."""
        self._wait()
        return self._mapped[slot]

    def transfer(
        self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], after: torch.cuda.Event | None = None
    ) -> None:
        """Copies each pair's second tensor into its first. A GPU starts at `after`, or behind all queued work."""
        if self._from_gpu is not None:
            self._from_gpu.copy(pairs, after)
            return
        for view, tensor in pairs:
            view.copy_(tensor)

    def unmap(self) -> None:
        self._wait()
        if self._from_gpu is not None:
            self._from_gpu.unpin_all()
        self._mapped.clear()
        self.size = 0

    def _wait(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.wait()

    def _map(self) -> None:
        for slot in self._slots:
            slot.reserve(self.size)
            memory = self._mapped[slot] = memoryview(mmap.mmap(slot.file, self.size))
            populate(memory)
            if self._from_gpu is not None:
                self._from_gpu.pin(memory)
