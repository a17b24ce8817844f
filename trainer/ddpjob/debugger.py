"""Makes `breakpoint()` work in a worker, which has no terminal of its own.

The stopped process tells its agent (the ddpjob process that runs a node's workers) where it has stopped, and waits.
When a user connects, the agent hands that connection over, and pdb uses it as its input and output. We call such a user
a visitor. A job's `PYTHONBREAKPOINT` names `set_trace`, so this also works in a DataLoader's processes and in the
programs that the job's command starts.
"""

import contextlib
import functools
import io
import os
import pdb
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, cast

from ddpjob.errors import headline_of
from ddpjob.wire.channel import SOCKET_VARIABLE, Channel
from ddpjob.wire.messages import AtBreakpoint, Done
from ddpjob.wire.visits import AWAITS_LINE

# Read now, since the script may change its environment.
_AGENT = os.environ.get(SOCKET_VARIABLE)


def set_trace(**options: Any) -> None:
    stop_in(sys._getframe(1), **options)


def stop_in(frame: FrameType, header: str | None = None, **_: object) -> None:
    debugger = _debugger_of(os.getpid(), threading.get_ident()) if _AGENT else pdb.Pdb()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(frame)


def post_mortem(error: BaseException) -> None:
    debugger = _Debugger(f", after {headline_of(error)}")
    debugger.message("".join(traceback.format_exception(error)).rstrip())
    debugger.reset()
    debugger.interaction(None, error.__traceback__)
    debugger.terminal.hang_up()


class _Terminal(io.TextIOBase):
    """Keeps pdb's output until a visitor can take it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._unsent = ""
        self._visitor: socket.socket | None = None
        self._stop: tuple[Channel, str] | None = None

    @contextlib.contextmanager
    def stopped_at(self, place: str) -> Iterator[None]:
        """The job's status says so for as long as the connection to the agent is open."""
        agent = Channel.connect(_AGENT or "")
        try:
            self._stop = agent, place
            if self._visitor is not None:
                agent.send(AtBreakpoint(self._rank, place, has_visitor=True))
            yield
        finally:
            _end(agent.socket)

    def write(self, text: str) -> int:
        self._unsent += text
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        visitor = self._visitor = self._visitor or self._wait_for_visitor()
        with contextlib.suppress(OSError):
            self._send(AWAITS_LINE)
            with visitor.makefile("rb", buffering=0) as lines:
                if line := lines.readline():
                    return line.decode(errors="replace")
        # The rank stays where it is, and the next visitor is shown the place.
        self.hang_up()
        return "list .\n"

    def hang_up(self) -> None:
        if self._visitor is not None:
            with contextlib.suppress(OSError):
                self._send(b"")
            _end(self._visitor)
        self._visitor = None

    def _send(self, ending: bytes) -> None:
        assert self._visitor is not None
        text, self._unsent = self._unsent, ""
        self._visitor.sendall(text.encode(errors="replace").replace(AWAITS_LINE, b"") + ending)

    def _wait_for_visitor(self) -> socket.socket:
        assert self._stop is not None
        agent, place = self._stop
        (file,) = agent.ask(AtBreakpoint(self._rank, place, has_visitor=False), Done)[1]
        connection = socket.socket(fileno=file)
        connection.set_inheritable(False)
        connection.settimeout(None)
        return connection


def _end(connection: socket.socket) -> None:
    """Closing is not enough: a loader's processes that were forked meanwhile have it open too."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Debugger(pdb.Pdb):
    def __init__(self, cause: str = "") -> None:
        rank = int(os.environ.get("RANK", 0))
        self.terminal, self._cause = _Terminal(rank), cause
        super().__init__(stdin=cast(Any, self.terminal), stdout=cast(Any, self.terminal), nosigint=True)
        self.prompt = f"(Pdb rank {rank}) "

    def interaction(self, frame: FrameType | None, trace: Any) -> None:
        stopped, line = (frame, frame.f_lineno) if frame else [*traceback.walk_tb(trace)][-1]
        with self.terminal.stopped_at(f"{stopped.f_code.co_filename}:{line}{self._cause}"):
            super().interaction(frame, trace)

    def set_continue(self) -> None:
        self.terminal.hang_up()  # so that the visitor can turn to another rank
        super().set_continue()

    def set_quit(self) -> None:
        self.terminal.hang_up()
        super().set_quit()


@functools.cache
def _debugger_of(process: int, thread: int) -> _Debugger:
    """One that steps over a second breakpoint keeps its visitor."""
    return _Debugger()
