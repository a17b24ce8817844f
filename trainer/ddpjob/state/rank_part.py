"""Packs and unpacks a rank's part: the state that each rank has for itself, such as its random generators.

A part is one safetensors file, which is built in memory.
"""

import pickle
from collections.abc import Mapping
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.state import layout, trees
from ddpjob.state.keys import Key

# The bytes of all that is no tensor, as `state.pt` has them for the replicated state.
_REST = "ddpjob.rest"


def pack(objects: Mapping[Key, Any]) -> bytes:
    return _file_of(*_gather(objects))


def sketch(objects: Mapping[Key, Any]) -> bytes:
    """Several times as quick as `pack`, for a mark. It is a pickle, and so must never leave the job's memory."""
    rest, tensors = _gather(objects)
    raw = {name: (layout.Entry(each.dtype, tuple(each.shape), 0), _bytes_of(each)) for name, each in tensors.items()}
    return pickle.dumps((rest, raw))


def pack_sketch(data: bytes) -> bytes:
    rest, raw = pickle.loads(data)
    return _file_of(rest, {name: entry.view(memoryview(bytearray(values))) for name, (entry, values) in raw.items()})


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return layout.as_bytes(tensor.detach().contiguous().view(-1).view(torch.uint8)) if tensor.numel() else b""


def _gather(objects: Mapping[Key, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    states = {str(key): trees.split(item.state_dict(), key.prefix, tensors, str(key)) for key, item in objects.items()}
    return {"states": states, "on_gpu": [name for name, tensor in tensors.items() if not tensor.is_cpu]}, tensors


def _file_of(rest: dict[str, Any], tensors: dict[str, torch.Tensor]) -> bytes:
    return b"".join(map(bytes, layout.chunks(tensors | {_REST: layout.as_tensor(trees.dump(rest))})))


class RankPart:
    def __init__(self, data: bytes | bytearray, device: torch.device, origin: str) -> None:
        self._file = memoryview(bytearray(data))
        self._device = device
        try:
            self._entries = layout.read_entries(self._file)
            rest = trees.load(layout.as_bytes(self._entries[_REST].view(self._file)), f"a rank's file of {origin}")
            self._states = {Key.parse(key): state for key, state in rest["states"].items()}
            self._on_gpu = set(rest["on_gpu"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Error(f"a rank's file of {origin} was not written by ddpjob. Use another output folder.") from None
        self.keys = list(self._states)

    def state_of(self, key: Key) -> Any:
        """A new copy each time."""

        def fetch(name: str) -> torch.Tensor:
            return self._entries[name].view(self._file).to(self._device if name in self._on_gpu else "cpu", copy=True)

        return trees.join(self._states[key], fetch)
