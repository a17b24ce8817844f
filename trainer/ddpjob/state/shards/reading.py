"""Reads the tensors of a sharded snapshot or checkpoint.

A rank that holds the same block of a tensor as before reads just that stored piece. After a change of size or mesh, it
puts its block together from the stored pieces that overlap it.
"""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ddpjob.errors import Error
from ddpjob.state import dtensors, layout, replica_digests, trees
from ddpjob.state.keys import Key
from ddpjob.state.leaves import Leaf
from ddpjob.storage.manifest import shard_file, state_file
from ddpjob.storage.ranges import Ranges

_STAGING_BYTES = 4 * 2**20


class Place(NamedTuple):
    """Of one piece, as `Division.table` writes it."""

    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    extent: tuple[int, ...]
    is_dtensor: bool
    writer: int
    stored_as: str


class ShardSet:
    def __init__(self, ranges: Ranges, sizes: Mapping[str, int], origin: str, rank: int = 0, size: int = 0) -> None:
        """`sizes` are those of the files. `rank` of `size` is the reader, if it is a worker."""
        self.origin = origin
        self.size = sum(shard_file(each) in sizes for each in range(len(sizes)))
        self.has_same_size = size == self.size
        # A piece was put together from other ranks' pieces.
        self.was_recut = False
        self._ranges, self._sizes = ranges, sizes
        self._rank = rank if self.has_same_size else 0
        self._contents: dict[int, Any] = {}
        self._entries: dict[int, dict[str, layout.Entry]] = {}
        # Digests of what came from afar. A resume loads most objects twice, and need not fetch that again.
        self._filled: dict[str, int] = {}
        self.contents = self._contents_of(self._rank)
        self.binding: str | None = self.contents["shards"]["binding"]
        self.clashes: dict[str, str] = self.contents["shards"]["clashes"]
        self.drift: tuple[str, int, int] | None = self.contents["shards"]["drift"]

    def read_file(self, name: str) -> bytearray:
        self._ranges.read_into(name, 0, memoryview(data := bytearray(self._sizes[name])))
        return data

    def outline(self, key: Key) -> Any:
        return self._outline_of(self._rank, key)

    def outlines(self, key: Key) -> list[Any]:
        """Those of all ranks that have the object."""
        ranks = (rank for rank in range(self.size) if str(key) in self._contents_of(rank)["objects"])
        return [self._outline_of(rank, key) for rank in ranks]

    def refusal(self) -> Error:
        return Error(
            f"{self.origin} cannot be cut for another size or mesh, since its ranks hold different modules or state of "
            f"their own, such as {self.binding}. Resume with {self.size} workers, placed as they were. Or use another "
            "output folder, with checkpoint.initFrom if you want to start from its weights. Nothing was changed."
        )

    @torch.no_grad()
    def fill(self, name: str, rank: int, target: torch.Tensor) -> None:
        """`rank` is the one whose outline has the leaf."""
        own, offsets, place = dtensors.local(target), dtensors.offsets_of(target), self._place(rank, name)
        if not own.numel() or (name in self._filled and self._filled[name] == replica_digests.digest_of([own])):
            return
        places = [place] if place is not None and (place.offsets, place.extent) == (offsets, own.shape) else []
        if not places and self.binding is not None and self.has_same_size:
            raise self.refusal()
        self.was_recut |= not places
        places = places or self._blocks_of(name)
        if sum(self._copy_overlap(each, own, offsets) for each in places) != own.numel():
            raise Error(f"{self.origin} lacks a part of {name}. Use another checkpoint.")
        if not all(self._ranges.is_near(shard_file(each.writer)) for each in places):
            self._filled[name] = replica_digests.digest_of([own])

    def _outline_of(self, rank: int, key: Key) -> Any:
        def leaf(name: str) -> Leaf:
            place = self._place(rank, name)
            assert place is not None
            return _Stored(self, name, rank, place)

        return trees.join(self._contents_of(rank)["objects"][str(key)]["state"], leaf)

    def _contents_of(self, rank: int) -> Any:
        if rank not in self._contents:
            self._contents[rank] = trees.load(bytes(self.read_file(state_file(rank))), f"a file of {self.origin}")
        return self._contents[rank]

    def _place(self, rank: int, name: str) -> Place | None:
        values = self._contents_of(rank)["shards"]["places"].get(name)
        return values and Place(*values)

    def _blocks_of(self, name: str) -> list[Place]:
        """Of replicas, the lowest rank's."""
        places = filter(None, (self._place(rank, name) for rank in reversed(range(self.size))))
        return list({each.offsets: each for each in places if math.prod(each.extent)}.values())

    def _copy_overlap(self, place: Place, own: torch.Tensor, offsets: tuple[int, ...]) -> int:
        """Returns how many values that were."""
        starts = list(map(max, place.offsets, offsets))
        ends = [min(a + m, b + n) for a, m, b, n in zip(place.offsets, place.extent, offsets, own.shape, strict=True)]
        extent = [end - start for start, end in zip(starts, ends, strict=True)]
        if any(length <= 0 for length in extent):
            return 0
        target = dtensors.block_of(own, map(int.__sub__, starts, offsets), extent)
        inside, entry = list(map(int.__sub__, starts, place.offsets)), self._entry_of(place)
        if not extent:
            target, inside, entry = target.view(1), [0], entry._replace(shape=(1,))
        read = functools.partial(self._read_rows, shard_file(place.writer), entry)
        if (
            target.is_cpu
            and target.is_contiguous()
            and (target.dtype, target.shape[1:]) == (entry.dtype, entry.shape[1:])
        ):
            read(inside[0], target)
            return target.numel()
        rows = min(len(target), max(1, _STAGING_BYTES * entry.shape[0] // entry.size))
        staging = torch.empty((rows, *entry.shape[1:]), dtype=entry.dtype, device="cpu")
        for index, part in enumerate(target.split(rows)):
            read(inside[0] + index * rows, staging[: len(part)])
            part.copy_(dtensors.block_of(staging, [0, *inside[1:]], part.shape))
        return target.numel()

    def _read_rows(self, file: str, entry: layout.Entry, first: int, into: torch.Tensor) -> None:
        memory = memoryview((ctypes.c_char * into.nbytes).from_address(into.data_ptr())).cast("B")
        self._ranges.read_into(file, entry.offset + first * (entry.size // entry.shape[0]), memory)

    def _entry_of(self, place: Place) -> layout.Entry:
        if place.writer not in self._entries:
            name = shard_file(place.writer)
            self._ranges.read_into(name, 0, memoryview(length := bytearray(8)))
            header = memoryview(bytearray(min(8 + int.from_bytes(length, "little"), self._sizes[name])))
            self._ranges.read_into(name, 0, header)
            self._entries[place.writer] = layout.read_entries(header, self._sizes[name])
        return self._entries[place.writer][place.stored_as]


class _Stored(Leaf):
    def __init__(self, shards: ShardSet, name: str, rank: int, place: Place) -> None:
        super().__init__(getattr(torch, place.dtype), place.shape)
        self.stays_plain = shards.binding is not None and not place.is_dtensor
        self._fill = functools.partial(shards.fill, name, rank)

    def fill(self, target: torch.Tensor) -> torch.Tensor:
        self._fill(target)
        return target

    def skip(self) -> None:
        """Each rank reads by itself."""
