"""A worker's counters, in memory that it shares with its agent.

A write costs a step next to nothing, and the agent can read them from a worker that is frozen or dead.
"""

import mmap
import os
from typing import overload

_SIZE = mmap.PAGESIZE


class _Cell:
    def __init__(self, index: int) -> None:
        self._index = index

    @overload
    def __get__(self, board: None, owner: type) -> "_Cell": ...
    @overload
    def __get__(self, board: "Board", owner: type) -> int: ...
    def __get__(self, board: "Board | None", owner: type) -> "int | _Cell":
        return self if board is None else board.cells[self._index]

    def __set__(self, board: "Board", value: int) -> None:
        board.cells[self._index] = value


class Board:
    step = _Cell(0)
    epoch = _Cell(1)
    passed_step = _Cell(2)
    # Since this worker started.
    steps_done = _Cell(3)
    samples_done = _Cell(4)
    # Both by `time.monotonic_ns`, which all processes of a machine share.
    last_progress = _Cell(5)
    busy_until = _Cell(6)
    can_pause = _Cell(7)
    # The only cell that the agent writes.
    pause_wanted = _Cell(8)

    def __init__(self, file: int = -1) -> None:
        """Maps `file`, or private memory where no agent is reading."""
        if file >= 0:
            os.ftruncate(file, _SIZE)
        self.cells = memoryview(mmap.mmap(file, _SIZE)).cast("q")
