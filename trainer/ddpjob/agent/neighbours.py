"""Agents of one attempt ping each other, so that the operator has a second witness when one of them falls silent.

A kernel accepts connections for a process that is frozen, so only an answer from the agent itself counts.
"""

import contextlib
import selectors
import socket
import threading
from collections.abc import Callable, Collection
from typing import Literal

from ddpjob.wire.protocol import UNANSWERED_SECONDS, Neighbour

_PING = b"?"
_PING_SECONDS = 0.5
_MAX_CALLERS = 16


class Echo:
    """Answers pings. It has a thread of its own, since the main loop may wait for many seconds."""

    def __init__(self, address: str) -> None:
        self.port: int | None = None
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            self._socket = socket.create_server((address, 0), family=family)
        except OSError:  # some sandboxes do not own the pod's address, and its silence alone must then do
            return
        self._socket.setblocking(False)
        self.port = self._socket.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._callers: list[socket.socket] = []
        threading.Thread(target=self._serve, name="ddpjob-echo", daemon=True).start()

    def _serve(self) -> None:
        while True:
            ready = {key.fileobj for key, _ in self._selector.select()}
            for caller in [caller for caller in self._callers if caller in ready]:
                self._answer(caller)
            if self._socket in ready:
                self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            caller, _ = self._socket.accept()
            caller.setblocking(False)
            self._selector.register(caller, selectors.EVENT_READ)
            self._callers.append(caller)
        if len(self._callers) > _MAX_CALLERS:  # a neighbour that was lost never hangs up
            self._hang_up(self._callers[0])

    def _answer(self, caller: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if caller.recv(64):
                caller.send(_PING)
                return
        self._hang_up(caller)

    def _hang_up(self, caller: socket.socket) -> None:
        self._callers.remove(caller)
        self._selector.unregister(caller)
        caller.close()


class _Line:
    """To one neighbour. One that has never answered stays unknown, since a firewall may be in the way."""

    def __init__(self, address: tuple[str, int], on_change: Callable[[], None]) -> None:
        self.state: Literal["unknown", "answers", "unanswered", "closed"] = "unknown"
        self._address, self._on_change = address, on_change
        # Waits are counted, and not timed: time in which this process was stopped or starved says nothing.
        self._misses = 0
        self.ended = threading.Event()
        threading.Thread(target=self._keep, name="ddpjob-neighbour", daemon=True).start()

    def _keep(self) -> None:
        while not self.ended.is_set():
            try:
                with socket.create_connection(self._address, _PING_SECONDS) as line:
                    if self._ping_until_closed(line):
                        continue  # only a refusal of the next call shows that the agent is gone
            except ConnectionRefusedError:
                self._enter("closed")
            except TimeoutError:
                self._miss()
                continue
            except OSError:
                self._miss()
            self.ended.wait(_PING_SECONDS)

    def _ping_until_closed(self, line: socket.socket) -> bool:
        """True if the neighbour has answered on this connection."""
        has_answered, awaits_answer = False, True
        with contextlib.suppress(ConnectionError):
            line.send(_PING)
            while not self.ended.is_set():
                try:
                    if not line.recv(64):
                        break
                    has_answered, awaits_answer, self._misses = True, False, 0
                    self._enter("answers")
                except TimeoutError:
                    if awaits_answer:
                        self._miss()
                    line.send(_PING)
                    awaits_answer = True
        return has_answered

    def _miss(self) -> None:
        self._misses += 1
        if self._misses * _PING_SECONDS >= UNANSWERED_SECONDS and self.state != "closed":
            self._enter("unanswered")

    def _enter(self, state: Literal["answers", "unanswered", "closed"]) -> None:
        if state != self.state and (state == "answers" or self.state != "unknown"):
            self.state = state
            self._on_change()


class Neighbours:
    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` runs in another thread."""
        self._on_change = on_change
        self._lines: dict[Neighbour, _Line] = {}

    def watch(self, neighbours: Collection[Neighbour]) -> None:
        for former in self._lines.keys() - set(neighbours):
            self._lines.pop(former).ended.set()
        for new in set(neighbours) - self._lines.keys():
            self._lines[new] = _Line((new.address, new.port), self._on_change)

    def that_are(self, state: Literal["answers", "unanswered", "closed"]) -> tuple[int, ...]:
        """Their node ranks."""
        return tuple(sorted(neighbour.node_rank for neighbour, line in self._lines.items() if line.state == state))
