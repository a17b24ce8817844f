"""Manages the warm process's standbys: picks the one that forks a worker, replaces a stale one, or does without them.

One standby serves all ranks, up to the first import that reads a variable such as RANK. From there on, each rank gets
its own fork of that standby. A worker waits for a standby that is still importing, since it needs the same imports.
"""

import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpjob.agent.spawn import processes
from ddpjob.agent.spawn.orders import Dropped, Fork, Note, Prepared, Refused, Started
from ddpjob.linux import cgroup
from ddpjob.wire.channel import Channel

_ANSWER_SECONDS = 5.0
# The key of the standby for all ranks. The others' is their LOCAL_RANK.
_SHARED = ""


@dataclass(eq=False)
class Order:
    request: Fork
    files: list[int]
    # The standbys that have been made anew for it, which is not done twice.
    renewed: set[str] = field(default_factory=set)

    def close_files(self) -> None:
        for file in self.files:
            os.close(file)


@dataclass(eq=False)
class _Standby:
    channel: Channel
    # Its process changes with each import, and its group stays.
    group: int = 0
    prepared: Prepared | None = None


class Standbys:
    def __init__(self, agent: Channel, program: Sequence[str]) -> None:
        """`program` is the entry, the target and its arguments, or empty for no standbys."""
        self._agent = agent
        self._program = list(program)
        self._standbys: dict[str, _Standby] = {}
        self._waiting: list[Order] = []
        self._said: set[str] = set()
        self._oom_kills = cgroup.oom_kills()
        self._first = self._order_shared() if program else None

    @property
    def sockets(self) -> list[socket.socket]:
        return [standby.channel.socket for standby in self._standbys.values()]

    @property
    def groups(self) -> list[int]:
        return [standby.group for standby in self._standbys.values()]

    @property
    def is_importing(self) -> bool:
        return any(standby.prepared is None for standby in self._standbys.values())

    def add(self, order: Order) -> None:
        self._waiting.append(order)

    def next_to_fork(self) -> Order | None:
        """Has standbys fork the workers that they can. Returns an order that the warm process must fork itself."""
        if self._first is not None:
            first, self._first = self._first, None
            return first
        self._check_memory()
        for order in list(self._waiting):
            while order in self._waiting:
                if order.request.becomes != "script" or order.request.arguments != self._program:
                    self._waiting.remove(order)
                    return order
                if _SHARED not in self._standbys:
                    return self._order_shared()
                if not self._advance(order):
                    break
        return None

    def note_forked(self, order: Order, pid: int) -> None:
        if order.request.becomes == "standby":
            self._standbys[_SHARED].group = pid
        else:
            self._agent.send(Started(pid, order.request.name))

    def hear(self, readable: Sequence[object]) -> None:
        for key, standby in list(self._standbys.items()):
            if standby.channel.socket not in readable or key not in self._standbys:
                continue
            try:
                prepared = standby.channel.receive()[0]
            except EOFError:
                self._lose(key, "it has ended", for_good=standby.prepared is None)
                continue
            assert isinstance(prepared, Prepared)
            standby.prepared = prepared
            if prepared.note:
                self._say(prepared.note)
            if not prepared.is_of_use:
                self._do_without()

    def drop_waiting(self) -> None:
        """Their attempt has ended."""
        for order in self._waiting:
            order.close_files()
            self._agent.send(Dropped(order.request.name))
        self._waiting.clear()

    def close_in_fork(self) -> None:
        for standby in self._standbys.values():
            standby.channel.close()
        for order in self._waiting:
            order.close_files()

    def _order_shared(self) -> Order:
        ours, theirs = socket.socketpair()
        self._standbys[_SHARED] = _Standby(Channel(ours))
        return Order(Fork("standby", "ddpjob-standby", self._program, {}), [theirs.detach()])

    def _advance(self, order: Order) -> bool:
        """False if the order must wait."""
        if (shared := self._standbys[_SHARED].prepared) is None:
            return False
        key = order.request.environment["LOCAL_RANK"] if shared.needs_rank else _SHARED
        if key not in self._standbys:
            self._start_own(key, order)
        elif self._standbys[key].prepared is None:
            return False
        elif (pid := self._ask(key, order, order.request, order.files)) is not None:
            self._waiting.remove(order)
            order.close_files()
            self.note_forked(order, pid)
        return True

    def _start_own(self, key: str, order: Order) -> None:
        ours, theirs = socket.socketpair()
        request = dataclasses.replace(order.request, becomes="standby", name=f"ddpjob-standby{key}")
        with theirs:
            pid = self._ask(_SHARED, order, request, [theirs.fileno()])
        if pid is None:
            ours.close()
        else:
            self._standbys[key] = _Standby(Channel(ours), pid)

    def _ask(self, key: str, order: Order, request: Fork, files: list[int]) -> int | None:
        """The id of the standby's new fork. With None, that standby is gone."""
        channel = self._standbys[key].channel
        permit, inlet = os.pipe()
        answer: object = Refused("it does not answer")
        channel.socket.settimeout(_ANSWER_SECONDS)
        with contextlib.suppress(OSError, EOFError):
            channel.send(request, [*files, permit])
            answer = channel.receive()[0]
        if isinstance(answer, Started):
            os.write(inlet, b"1")
        os.close(permit)
        os.close(inlet)
        if isinstance(answer, Started):
            return answer.pid
        assert isinstance(answer, Refused)
        self._lose(key, answer.reason, for_good=key in order.renewed)
        order.renewed.add(key)
        return None

    def _lose(self, key: str, reason: str, for_good: bool) -> None:
        if for_good:
            self._say(f"workers start without a standby from here on, since {reason}")
            self._do_without()
            return
        self._say(f"a standby is replaced, since {reason}")
        for each in list(self._standbys) if key == _SHARED else [key]:
            self._dismiss(each)

    def _check_memory(self) -> None:
        """A worker that writes to a page gets a copy, so at worst the standbys' whole size comes on top."""
        if not (size := sum(each.prepared.size for each in self._standbys.values() if each.prepared)):
            return
        available = cgroup.available_bytes()
        if cgroup.oom_kills() > self._oom_kills or (available is not None and available < size):
            self._say(
                f"the standby is left out, since its {size / 2**20:.0f} MiB do not fit the memory limit. "
                "Each attempt repeats the script's imports. Raise resources.limits.memory for faster restarts"
            )
            self._do_without()

    def _do_without(self) -> None:
        self._program = []
        for key in list(self._standbys):
            self._dismiss(key)

    def _dismiss(self, key: str) -> None:
        standby = self._standbys.pop(key)
        processes.send_signal(-standby.group, signal.SIGKILL)
        standby.channel.close()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._agent.send(Note(text))
