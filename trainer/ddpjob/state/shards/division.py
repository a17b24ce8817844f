"""Decides which rank writes each piece of a sharded state. Ranks that hold the same piece divide that work.

We find such replicas by comparing their values, and not by trusting the device mesh. So pipeline stages that use the
same parameter names each store their own pieces, and so do replicas that have drifted apart.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ddpjob.state.checksums import checksum
from ddpjob.state.shards.pieces import Piece, Pieces, Role


class Claim(NamedTuple):
    """What one rank holds."""

    stage: int
    pieces: list[Piece]
    # Of the pieces that another rank has too.
    checksums: dict[str, str]


@dataclass
class Division:
    """One rank's view. It holds until that rank's pieces change, or replicas stop being equal."""

    pieces: list[Piece]
    # By a piece's name, the rank whose file has it.
    writers: dict[str, int] = field(default_factory=dict)
    # The pieces that this rank has in common with others, by the first and last of those ranks and their hash.
    shared: dict[tuple[int, ...], list[str]] = field(default_factory=dict)
    # A tensor that keeps the state from being cut anew.
    binding: str | None = None
    # By model, such as "model.0", a weight that keeps the ranks' parts of it from being joined.
    clashes: dict[str, str] = field(default_factory=dict)
    # A weight whose replicas differ, and two of those ranks.
    drift: tuple[str, int, int] | None = None

    def table(self) -> dict[str, Any]:
        """Each of its places is stored in the order of the fields of `reading.Place`."""
        places = {
            each.name: (
                str(each.dtype).removeprefix("torch."),
                *(each.shape, each.offsets, each.extent, each.is_dtensor, self.writers[each.stored_as], each.stored_as),
            )
            for each in self.pieces
        }
        return {"places": places, "binding": self.binding, "clashes": self.clashes, "drift": self.drift}


def agree(own: Pieces, rank: int, exchange: Callable[[Any], list[Any]]) -> Division:
    """Collective, through `exchange`."""
    claims: list[Claim] = exchange(Claim(own.stage, own.pieces, {}))
    counts = collections.Counter(piece for claim in claims for piece in claim.pieces)
    sums = _checksums({each.name: own.tensors[each.name] for each in _stored(own.pieces) if counts[each] > 1})
    return divide(
        [claim._replace(checksums=theirs) for claim, theirs in zip(claims, exchange(sums), strict=True)], rank
    )


def divide(claims: Sequence[Claim], rank: int) -> Division:
    holders: dict[tuple[Piece, str | None], list[int]] = collections.defaultdict(list)
    for holder, claim in enumerate(claims):
        for piece in _stored(claim.pieces):
            holders[piece, claim.checksums.get(piece.name)].append(holder)
    division, loads = Division(claims[rank].pieces), [0] * len(claims)
    for (piece, _), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -_bytes_of(item[0][0]))):
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += _bytes_of(piece)
        if rank in ranks:
            # Each keeps a single number, such as a step count, or a resume would fetch hundreds of them one by one.
            division.writers[piece.name] = writer if piece.shape else rank
            if len(ranks) > 1:
                division.shared.setdefault((ranks[0], ranks[-1], hash(tuple(ranks))), []).append(piece.name)
    _note_conflicts(division, claims, holders)
    return division


def _note_conflicts(
    division: Division, claims: Sequence[Claim], holders: Mapping[tuple[Piece, str | None], list[int]]
) -> None:
    weights = [{each.name for each in claim.pieces if each.role is Role.WEIGHT} for claim in claims]
    division.binding = min(set.union(*weights) - set.intersection(*weights), default=None)
    # By name and place, the first rank that has it.
    firsts: dict[tuple[str, tuple[int, ...]], int] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for (piece, _), ranks in holders.items():
        if piece.role is Role.OTHER or not math.prod(piece.extent):
            continue
        first, rank = firsts.setdefault((piece.name, piece.offsets), ranks[0]), ranks[0]
        is_replica = piece.role is not Role.LOCAL and claims[first].stage == claims[rank].stage
        if shapes.setdefault(piece.name, piece.shape) != piece.shape or (first != rank and not is_replica):
            division.binding = division.binding or piece.name
            if piece.role is Role.WEIGHT:
                kind, number, key = piece.name.split(".", 2)
                division.clashes.setdefault(f"{kind}.{number}", key)
        elif first != rank:
            if piece.role is Role.WEIGHT:
                division.drift = division.drift or (piece.name, first, rank)
            if not piece.is_dtensor:  # no mesh says that these are replicas, and each rank may have its own experts
                division.binding = division.binding or piece.name


def _checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {name: checksum(tensor) for name, tensor in tensors.items() if tensor.numel()}


def _stored(pieces: Sequence[Piece]) -> list[Piece]:
    return [each for each in pieces if each.stored_as == each.name]


def _bytes_of(piece: Piece) -> int:
    return math.prod(piece.extent) * piece.dtype.itemsize
