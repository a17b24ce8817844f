"""Allocates the host memory for an optimizer's restored state from huge pages.

Most of the time of a restore goes to page faults, and huge pages need far fewer of those.
"""

import contextlib
import math
import mmap

import torch

from ddpjob.state import layout

# Only what is written takes memory.
_BLOCK_BYTES = 2**30
# A smaller tensor is left to torch, so that a small state takes no huge page.
_LEAST_BYTES = 2**18


class Arena:
    """A block is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def empty(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _LEAST_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        if size > len(self._free):
            block = mmap.mmap(-1, max(size, _BLOCK_BYTES), mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # the system has none
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(block)
        own, self._free = self._free[:size], self._free[layout.aligned(size) :]
        return torch.frombuffer(own, dtype=dtype).view(shape).detach()
