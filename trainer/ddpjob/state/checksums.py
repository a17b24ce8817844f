"""Tells whether a tensor has changed: surely by all of its bytes, or cheaply by a sample.

The sums are taken on the tensor's own device, since a hash on the host would first have to copy a whole model there.
They are sums of integers, so every device gives the same ones.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import torch

_CHUNK_WORDS = 2**17
# A tensor of up to this many values is its own sample.
_SMALL = 2**14
_VECTOR_STRIDE = 61


class Glance(NamedTuple):
    """What can be learnt about a tensor without reading all of it."""

    address: int
    # torch counts changes, except those through `.data`, NumPy and some fused kernels.
    version: int
    shape: tuple[int, ...]
    sample: str


def glance(tensor: torch.Tensor) -> Glance:
    return Glance(tensor.data_ptr(), version_of(tensor), tuple(tensor.shape), checksum(sample(tensor.detach())))


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() > _SMALL


def checksum(tensor: torch.Tensor) -> str:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    factors, sums = _factors(data.device), []
    buffer = torch.empty_like(factors[: len(data) // 4 + 1])  # a new one for each piece would cost more than the sum
    for piece in data.split(4 * _CHUNK_WORDS):
        if len(piece) % 4 or piece.storage_offset() % 4 or piece.data_ptr() % 4:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % 4)])
        words = buffer[: len(piece) // 4].copy_(piece.view(torch.int32))
        sums.append(words.mul_(factors[: len(words)]).sum())
    text = repr((tensor.dtype, list(tensor.shape), torch.stack(sums).tolist()))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sample(tensor: torch.Tensor, ordered_like: torch.Tensor | None = None) -> torch.Tensor:
    """Values along diagonals, so that there is one from each row and each column.

    A copy gives the same values as its original, if that is given as `ordered_like`.
    """
    if not is_large(tensor):
        return tensor
    # In the order of memory, so that flattening copies nothing.
    strides = (tensor if ordered_like is None else ordered_like).stride()
    tensor = tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    rows = tensor.shape[0]
    columns = tensor.numel() // rows
    stride = _VECTOR_STRIDE if 1 in (rows, columns) else min(rows, columns)
    while math.gcd(stride, columns) != 1:
        stride -= 1
    return tensor.reshape(-1)[::stride]


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    """Odd and scattered, so that changes do not cancel out. From no generator, since those differ between versions."""
    data = bytearray(hashlib.shake_128(b"ddpjob").digest(8 * _CHUNK_WORDS))
    return (torch.frombuffer(data, dtype=torch.int64) | 1).to(device)
