"""Reads and writes the safetensors format: a length, a JSON header, and the tensors' raw bytes.

We do not use the safetensors package, for two reasons. Tensors must be copied straight into shared memory, and ddpjob
must run in images that have only torch.
"""

import json
import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ddpjob.state.dtensors import is_dtensor
from ddpjob.storage.manifest import CHUNK_BYTES

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_ALIGNMENT = 64

Tensors = Mapping[str, torch.Tensor]


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # From the start of the file.
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, file: memoryview) -> torch.Tensor:
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(file[self.offset : self.offset + self.size], dtype=self.dtype).view(self.shape)


class Layout(NamedTuple):
    header: bytes
    entries: dict[str, Entry]
    size: int


def can_hold(tensor: torch.Tensor) -> bool:
    """Of a DTensor, only the local part can be held."""
    is_dense = not is_dtensor(tensor) and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.dtype in DTYPE_NAMES and is_dense and not torch.nn.parameter.is_lazy(tensor)


def as_tensor(data: bytes | bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    """Of a tensor of bytes. Without NumPy, which an image may lack."""
    data = bytearray(tensor.numel())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def lay_out(tensors: Tensors) -> Layout:
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The format allows no gaps, so wide types go first to keep every tensor aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        starts[key], end = end, end + tensor.nbytes
        described[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[key], end]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text = text.ljust(aligned(8 + len(text)) - 8)
    header = len(text).to_bytes(8, "little") + text
    entries = {key: Entry(tensors[key].dtype, tuple(tensors[key].shape), len(header) + starts[key]) for key in starts}
    return Layout(header, entries, len(header) + end)


def chunks(tensors: Tensors, fetch: Callable[[str], torch.Tensor] | None = None) -> Iterator[bytes | memoryview]:
    """The file's bytes, with little memory. Each chunk is valid until the next is asked for.

    With `fetch`, `tensors` only give the shapes and types, and each one's values are asked for in its turn.
    """
    fetch = fetch or tensors.__getitem__
    layout = lay_out(tensors)
    yield layout.header
    buffer = memoryview(bytearray(min(CHUNK_BYTES, layout.size)))
    staging = torch.frombuffer(buffer, dtype=torch.uint8)
    for key, entry in layout.entries.items():
        if entry.size:
            for piece in fetch(key).detach().contiguous().view(-1).view(torch.uint8).split(CHUNK_BYTES):
                staging[: len(piece)].copy_(piece)
                yield buffer[: len(piece)]


def read_entries(file: memoryview, size: int | None = None) -> dict[str, Entry]:
    """Raises ValueError unless `file` is in this layout. With the whole file's `size`, its header is enough."""
    start = 8 + int.from_bytes(file[:8], "little")
    try:
        if start > len(file):
            raise ValueError
        described = json.loads(bytes(file[8:start]))
        described.pop("__metadata__", None)
        entries = {
            key: Entry(_DTYPES[each["dtype"]], tuple(each["shape"]), start + each["data_offsets"][0])
            for key, each in described.items()
        }
        if any(entry.offset + entry.size > (size or len(file)) for entry in entries.values()):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError("it is not a whole safetensors file") from None
    return entries


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
