"""Stores the marks of a node's ranks in the agent's memory. They let a step be rescued although one rank has died.

A rank leaves a mark between two steps. It holds the state that only this rank has, such as its random state, and a
digest by which the ranks' replicated state can be compared. Each rank keeps its last two marks, since it may be a step
ahead of the others.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_PART_BYTES = 2**24
SESSION_BYTES = 16
_HEADER = struct.Struct(f"<{SESSION_BYTES}s5q")
# The file is sparse, so a cell takes only the memory that is written.
_CELL_BYTES = MAX_PART_BYTES + 4096


class Heading(NamedTuple):
    # Random, and the same on all ranks of one run in one attempt.
    session: bytes
    step: int
    rank: int
    workers: int
    digest: int


class MarkFile:
    def __init__(self, file: int) -> None:
        self.file = file
        self._written = 0

    def write(self, local_rank: int, heading: Heading, part: bytes) -> None:
        """The header comes last, so a rank that is killed in here leaves an empty cell."""
        start = (2 * local_rank + self._written % 2) * _CELL_BYTES
        self._written += 1
        os.pwrite(self.file, bytes(_HEADER.size), start)
        if len(part) <= MAX_PART_BYTES and os.pwrite(self.file, part, start + _HEADER.size) == len(part):
            os.pwrite(self.file, _HEADER.pack(*heading, len(part)), start)

    def headings(self) -> list[Heading]:
        return [heading for heading, _, _ in self._cells()]

    def parts(self, session: bytes, step: int) -> dict[int, bytes]:
        """By rank."""
        wanted = (cell for cell in self._cells() if (cell[0].session, cell[0].step) == (session, step))
        return {heading.rank: os.pread(self.file, length, start) for heading, start, length in wanted}

    def _cells(self) -> Iterator[tuple[Heading, int, int]]:
        for start in range(0, os.fstat(self.file).st_size - _HEADER.size + 1, _CELL_BYTES):
            *fields, length = _HEADER.unpack(os.pread(self.file, _HEADER.size, start))
            if (heading := Heading(*fields)).workers:
                yield heading, start + _HEADER.size, length


def is_complete(headings: Iterable[Heading], session: bytes, step: int) -> bool:
    """Every rank has marked that step, and all had the same replicated state."""
    found = [each for each in headings if (each.session, each.step) == (session, step)]
    return len({each.digest for each in found}) == 1 and {each.rank for each in found} == set(range(found[0].workers))
