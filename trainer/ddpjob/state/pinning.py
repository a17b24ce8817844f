"""Copies tensors from a GPU straight into a snapshot's shared memory.

To make that fast, it pins the memory, and runs the copies on a CUDA stream of their own.
"""

import contextlib
from collections.abc import Iterable

import torch

_PORTABLE = 1  # cudaHostRegisterPortable


class PinnedCopier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # Each holds its mapping, which must outlive its registration.
        self._pinned: list[torch.Tensor] = []

    def pin(self, memory: memoryview) -> None:
        """Where the driver refuses, copies go through its own buffer, and are only slower."""
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        if int(torch.cuda.cudart().cudaHostRegister(whole.data_ptr(), whole.numel(), _PORTABLE)) == 0:
            self._pinned.append(whole)
            return
        with contextlib.suppress(RuntimeError):  # the next kernel's check would report that refusal as its own
            torch.ones(1, device=self._device)

    def unpin_all(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned[-1].data_ptr())
            self._pinned.pop()

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], after: torch.cuda.Event | None = None) -> None:
        """Queues all of them behind `after`, or else behind all work so far, and waits once."""
        self._stream.wait_event(after or torch.cuda.current_stream(self._device).record_event())
        with torch.cuda.stream(self._stream):
            for view, tensor in pairs:
                view.copy_(tensor, non_blocking=tensor.device == self._device)
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # the stream's own wait would spin
