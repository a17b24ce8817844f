"""The relay: a thread on rank 0 through which the ranks agree on a step to save at, and gather their state for it.

A snapshot needs each rank's part (the state that only it has) from the same step. Agreeing on that by a collective
would slow every step, so the relay has its own connections and never touches the script's process group:

1. A rank that wants a snapshot offers its current step. The relay asks all others.
2. A thread of each rank offers the first step at which that rank could still save.
3. The latest of these steps becomes the plan, since every rank can still stop there.
4. At that step each rank sends its part. Once all are there, the relay sends the set to the ranks that hold snapshots.

The relay also compares the ranks' digests (`comparisons.py`). A rank gets that verdict before the set of the same step.
"""

import contextlib
import functools
import hmac
import operator
import os
import secrets
import socket
import threading
from collections.abc import Set
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Literal

from ddpjob.snapshots.comparisons import Comparisons, Digests, Moment, Verdict

_LOOPBACK = "127.0.0.1"
_TOKEN_BYTES = 32
_TOKEN_SECONDS = 10
# Sets that still lack a part. An older one will never be complete: some rank has gone another way.
_OPEN_SETS = 4


@dataclass(frozen=True)
class Ask:
    pass


@dataclass(frozen=True)
class Plan:
    """From a rank it is an offer, and from the relay the decision."""

    step: int
    # The ranks that copy the replicated state, and get the parts.
    holders: frozenset[int] = frozenset()
    # All ranks stop there, for a planned stop.
    pauses: bool = False
    # It is for a checkpoint, so all ranks wait to hear whether they are equal.
    waits: bool = False

    def __or__(self, other: "Plan") -> "Plan":
        step, holders = max(self.step, other.step), self.holders | other.holders
        return Plan(step, holders, self.pauses or other.pauses, self.waits or other.waits)

    def covers(self, wish: "Plan") -> bool:
        return self.holders >= wish.holders and self.pauses >= wish.pauses and self.waits >= wish.waits


@dataclass(frozen=True)
class Place:
    """In the script. Only parts from one place make a set."""

    kind: Literal["step", "end of loop", "break"]
    step: int
    # How many loops the rank had ended before.
    loop: int
    # Ranks with sharded state may meet several times in one place.
    turn: int = 0

    @property
    def moment(self) -> Moment:
        return Moment(self.loop, self.kind != "step", self.step)


@dataclass(frozen=True)
class Part:
    place: Place
    holders: frozenset[int]
    data: bytes
    # The objects that the rank knows to differ.
    apart: frozenset[str] = frozenset()


@dataclass(frozen=True)
class CompleteSet:
    place: Place
    # By rank.
    parts: list[bytes]
    # The objects that every rank knew to differ.
    apart: frozenset[str] = frozenset()


@dataclass(frozen=True)
class LostSet:
    """A rank whose part is missing has ended, is past that step, or has left the loop in another way."""

    place: Place
    has_ended: bool = False


@dataclass(frozen=True)
class Door:
    """Where the relay listens."""

    host: str
    port: int
    token: bytes

    def enter(self, rank: int) -> Connection:
        with socket.create_connection((self.host, self.port), timeout=None) as link:
            link.sendall(self.token)
            line = _line_over(link)
        line.send(rank)
        return line


def _line_over(link: socket.socket) -> Connection:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


class Relay:
    def __init__(self, size: int, is_one_node: bool) -> None:
        host = _LOOPBACK if is_one_node else os.environ.get("MASTER_ADDR") or socket.gethostname()
        # A name may stand for another address here than on the other nodes.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host if host == _LOOPBACK else "", 0), family=family, backlog=size)
        self.door = Door(host, self._listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES))
        self._size = size
        self._lines: dict[int, Connection] = {}
        self._offers: dict[int, Plan] = {}
        self._sets: dict[Place, dict[int, Part]] = {}
        self._loops_ended = [0] * size
        self._last_steps = [0] * size
        self._comparisons = Comparisons(size)
        threading.Thread(target=self._serve, name="ddpjob-relay", daemon=True).start()

    def _serve(self) -> None:
        with self._listener:
            while len(self._lines) < self._size:
                self._admit(self._listener.accept()[0])
        ranks = {line: rank for rank, line in self._lines.items()}
        while self._lines:
            for line in connection.wait(self._lines.values()):
                assert isinstance(line, Connection)
                try:
                    self._hear(ranks[line], line.recv())
                except (EOFError, OSError):
                    self._lines.pop(ranks[line]).close()
                for verdict in self._comparisons.verdicts(self._lines):
                    self._send(verdict, self._lines.keys())
                self._decide()
                self._drop_lost_sets()

    def _admit(self, link: socket.socket) -> None:
        with link, contextlib.suppress(EOFError, OSError):
            link.settimeout(_TOKEN_SECONDS)
            if hmac.compare_digest(link.recv(_TOKEN_BYTES, socket.MSG_WAITALL), self.door.token):
                line = _line_over(link)
                self._lines[line.recv()] = line

    def _hear(self, rank: int, message: Plan | Part | Digests) -> None:
        if isinstance(message, Digests):
            self._comparisons.add(rank, message)
            return
        if isinstance(message, Plan):
            if not self._offers:
                self._send(Ask(), self._lines.keys())
            self._offers[rank] = message
            return
        parts = self._sets.setdefault(message.place, {})
        parts[rank] = message
        self._loops_ended[rank] = message.place.loop + (message.place.kind != "step")
        self._last_steps[rank] = message.place.step
        if len(parts) == self._size:
            del self._sets[message.place]
            holders = frozenset().union(*(part.holders for part in parts.values()))
            apart = frozenset.intersection(*(part.apart for part in parts.values()))
            self._send(CompleteSet(message.place, [parts[each].data for each in range(self._size)], apart), holders)

    def _drop_lost_sets(self) -> None:
        for place, parts in list(self._sets.items()):
            missing = [rank for rank in range(self._size) if rank not in parts]
            if any(self._has_passed(rank, place) for rank in missing) or len(self._sets) > _OPEN_SETS:
                del self._sets[place]
                self._send(LostSet(place, any(rank not in self._lines for rank in missing)), parts.keys())

    def _has_passed(self, rank: int, place: Place) -> bool:
        return rank not in self._lines or self._loops_ended[rank] > place.loop or self._last_steps[rank] > place.step

    def _decide(self) -> None:
        if self._offers and self._offers.keys() >= self._lines.keys():
            plan, self._offers = functools.reduce(operator.or_, self._offers.values()), {}
            self._send(plan, self._lines.keys())

    def _send(self, message: Ask | Plan | CompleteSet | LostSet | Verdict, ranks: Set[int]) -> None:
        for rank in ranks & self._lines.keys():
            with contextlib.suppress(OSError):  # it has ended, which we read next
                self._lines[rank].send(message)
