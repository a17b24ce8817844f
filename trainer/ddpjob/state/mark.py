"""Remembers the replicated state between two steps so cheaply that it can still be saved during the next step.

Such a record is a mark, and `session/rescue.py` uses it after a fault. Weights and optimizer state change only in an
optimizer's step, so a mark copies only what is small. Of each large tensor it keeps a sample and torch's version
counter, which later show whether the script has edited that tensor.
"""

import collections
import copy
import pickle
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ddpjob.state import checksums, layout, trees
from ddpjob.state.capture import state_of
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.state.replica_digests import COMPARED


class Mark:
    def __init__(
        self, cursor: Cursor, objects: Mapping[Key, Any], extras: Mapping[str, Any], differing: Collection[Key]
    ) -> None:
        """Call it under `torch.no_grad`. `differing` are the objects that each rank has in its own part."""
        self.cursor = copy.copy(cursor)
        self.objects = dict(objects)
        self._tensors: dict[str, torch.Tensor] = {}
        # The names of the tensors, by their type and by whether all ranks must have the same.
        self._names: dict[tuple[torch.dtype, bool], list[str]] = collections.defaultdict(list)
        rests: dict[Key, Any] = {}
        self.digest = 0
        for key, item in objects.items():
            tensors: dict[str, torch.Tensor] = {}
            rests[key] = trees.split(state_of(key, item), f"#{len(rests)}", tensors, str(key))
            if is_compared := key.kind in COMPARED and key not in differing:
                self.digest = zlib.crc32(repr(rests[key]).encode(), self.digest)
            for name, tensor in tensors.items():
                is_buffer = key.kind is Kind.MODEL and not isinstance(tensor, torch.nn.Parameter)
                self._names[tensor.dtype, is_compared and not is_buffer].append(name)
            self._tensors |= tensors
        self._rests = pickle.dumps((rests, extras))
        self._versions = {
            name: checksums.version_of(each) for name, each in self._tensors.items() if checksums.is_large(each)
        }
        samples = {name: checksums.sample(each) for name, each in self._tensors.items()}
        self._shapes = {name: each.shape for name, each in samples.items()}
        self._values = {
            kind: torch.cat([samples[name].reshape(-1).cpu() for name in names]) for kind, names in self._names.items()
        }
        for (_, is_compared), values in self._values.items():
            if is_compared:
                self.digest = zlib.crc32(layout.as_bytes(values.view(torch.uint8)), self.digest)

    @property
    def large_tensors(self) -> list[torch.Tensor]:
        return [self._tensors[name] for name in self._versions]

    def states(self) -> tuple[dict[Key, Any], Mapping[str, Any]]:
        """Each object's state, and the extras. Only the large tensors are the live ones."""
        kept = {
            name: values.clone().requires_grad_(self._tensors[name].requires_grad)
            for name, values in self._kept().items()
            if name not in self._versions
        }
        rests, extras = pickle.loads(self._rests)
        return {key: trees.join(rest, (self._tensors | kept).__getitem__) for key, rest in rests.items()}, extras

    def holds(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()) -> bool:
        """Whether the large tensors are unchanged. `copies` pairs live tensors with copies, which are checked too."""
        kept, names = self._kept(), {id(self._tensors[name]): name for name in self._versions}
        pairs = [*((each, each) for each in self.large_tensors), *(pair for pair in copies if id(pair[0]) in names)]
        return all(checksums.version_of(self._tensors[name]) == was for name, was in self._versions.items()) and all(
            _are_same_bits(checksums.sample(seen, ordered_like=live), kept[names[id(live)]]) for live, seen in pairs
        )

    def _kept(self) -> dict[str, torch.Tensor]:
        kept: dict[str, torch.Tensor] = {}
        for kind, names in self._names.items():
            shapes = [self._shapes[name] for name in names]
            pieces = self._values[kind].split([shape.numel() for shape in shapes])
            kept |= {name: piece.view(shape) for name, piece, shape in zip(names, pieces, shapes, strict=True)}
        return kept


def _are_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(each.detach().cpu().contiguous().view(-1).view(torch.uint8) for each in (first, second)))
