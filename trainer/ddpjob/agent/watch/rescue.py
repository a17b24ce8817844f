"""The agent's side of a rescue: after a fault, a surviving worker may snapshot the last step before all are killed.

Each worker that can rescue has a socket for this, its line. The worker sends a byte when it is able to, the agent sends
one as the request, and the worker sends another when it is done. The agent asks the lowest rank that is still alive,
since no other rank writes to the slots without that one knowing. `session/rescue.py` is the worker's side.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from ddpjob.agent.spawn import processes
from ddpjob.snapshots.slots import Slot

# Memory is copied many times as fast, so only a worker that is stuck takes this long.
_LEAST_SECONDS, _BYTES_PER_SECOND = 2.0, 2**28


class _Line(NamedTuple):
    pid: int
    end: socket.socket
    slot: Slot
    wake: Callable[[], None]


class Rescue:
    """Of one attempt on one node."""

    def __init__(self) -> None:
        # By rank. Only the lowest can have been asked.
        self._lines: dict[int, _Line] = {}
        self._deadline: float | None = None

    def open_line(self, rank: int, pid: int, slot: Slot, wake: Callable[[], None]) -> socket.socket:
        """Returns the worker's end. `wake` is called when `is_under_way` may have changed."""
        self._hang_up(rank)
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._lines[rank] = _Line(pid, ours, slot, wake)
        return theirs

    def is_under_way(self) -> bool:
        """The first call asks for it, so call this only once the attempt is lost."""
        while self._lines:
            line = self._lines[rank := min(self._lines)]
            heard = _hear(line.end)
            if heard == b"" or not processes.is_alive(line.pid):
                self._hang_up(rank)
            elif processes.is_stopped(line.pid):
                self.close()
            elif self._deadline is None and heard:
                self._ask(line)
            elif self._deadline is None or heard or time.monotonic() > self._deadline:
                self.close()
            else:
                return True
        return False

    def close(self) -> None:
        for rank in list(self._lines):
            self._hang_up(rank)

    def _ask(self, line: _Line) -> None:
        self._deadline = time.monotonic() + _LEAST_SECONDS + line.slot.size / _BYTES_PER_SECOND
        asyncio.get_running_loop().add_reader(line.end, line.wake)
        with contextlib.suppress(OSError):  # it has hung up, which we hear next
            line.end.send(b"\1")

    def _hang_up(self, rank: int) -> None:
        if (line := self._lines.pop(rank, None)) is not None:
            if asyncio.get_running_loop().remove_reader(line.end):
                self._deadline = None
            line.end.close()


def _hear(end: socket.socket) -> bytes | None:
    """None while the worker says nothing, and no bytes once it has hung up."""
    try:
        return end.recv(1)
    except BlockingIOError:
        return None
    except OSError:
        return b""
