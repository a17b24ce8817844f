"""Tracks which of a node's processes wait in the debugger, and connects `ddpjob debug` to one of them."""

import math
import socket
import time

from ddpjob.agent.listener import Caller
from ddpjob.errors import Error
from ddpjob.wire.channel import Message
from ddpjob.wire.messages import AtBreakpoint, Done, Gone
from ddpjob.wire.protocol import Breakpoint

_PLACE_CHARACTERS = 300


class Breakpoints:
    def __init__(self) -> None:
        self._stops: dict[Caller, AtBreakpoint] = {}
        self._left_at = -math.inf

    def hear(self, caller: Caller, message: Message) -> None:
        if isinstance(message, AtBreakpoint):
            self._stops[caller] = message
        elif isinstance(message, Gone) and caller in self._stops:
            del self._stops[caller]
            self._left_at = time.monotonic()

    @property
    def by_rank(self) -> tuple[Breakpoint, ...]:
        places = {stop.rank: stop.place[:_PLACE_CHARACTERS] for stop in self._stops.values()}
        return tuple(Breakpoint(*each) for each in sorted(places.items()))

    def was_in_use_within(self, seconds: float) -> bool:
        return bool(self._stops) or time.monotonic() < self._left_at + seconds

    def take(self, rank: int) -> Caller:
        """For a visitor. Raises Error."""
        stops = {caller: stop for caller, stop in self._stops.items() if stop.rank == rank}
        for caller, stop in stops.items():
            if not stop.has_visitor:
                self._stops[caller] = AtBreakpoint(rank, stop.place, has_visitor=True)
                return caller
        if stops:
            raise Error(f"someone else is in the debugger of rank {rank}. Wait until they have left it")
        raise Error(f"rank {rank} is not at a breakpoint. Put breakpoint() into the script, where it should stop")


def hand_over(caller: Caller, visitor: socket.socket) -> None:
    caller.channel.send(Done(), [visitor.fileno()])
