"""Answers visitors, the commands that look into a running job: `ddpjob stacks`, `profile`, `save`, `debug` and `exec`.

An error during a visit ends only that visit, and never the agent or the training.
"""

import asyncio
import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ddpjob.agent import breakpoints
from ddpjob.agent.attempt import Attempt
from ddpjob.agent.listener import Caller
from ddpjob.agent.output import say
from ddpjob.agent.profiles import Profiles
from ddpjob.agent.watch import stacks
from ddpjob.errors import Error, headline_of
from ddpjob.wire import codec
from ddpjob.wire.channel import Message
from ddpjob.wire.protocol import AgentConfig
from ddpjob.wire.visits import Question, Reply

_QUESTION_BYTES = 65536
_SIGN_OF_LIFE_SECONDS = 1.0


class Visitors:
    def __init__(self, config: AgentConfig, scratch_dir: Path, attempt: Callable[[], Attempt]) -> None:
        self.breakpoints = breakpoints.Breakpoints()
        self._config = config
        self._scratch_dir = scratch_dir
        self._attempt = attempt
        self._profiles = Profiles()
        self._loop = asyncio.get_running_loop()
        self._visits: set[asyncio.Task[None]] = set()
        self._socket = socket.socket(socket.AF_UNIX)
        if config.visitors_socket is not None:
            self._listen(Path(config.visitors_socket))

    def hear(self, caller: Caller, message: Message) -> None:
        self.breakpoints.hear(caller, message)
        self._profiles.hear(caller, message)

    def _listen(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
            self._socket.bind(str(path))
            path.chmod(0o600)
            self._socket.listen()
        except OSError as error:
            say(f"cannot listen at {path}: {error}. Training goes on, but `ddpjob stacks` and the like will not work.")
        else:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            self._visits.add(visit := asyncio.create_task(self._serve(_Visitor(self._socket.accept()[0]))))
            visit.add_done_callback(self._visits.discard)

    async def _serve(self, visitor: "_Visitor") -> None:
        with visitor.connection, contextlib.suppress(OSError):
            try:
                await self._answer(visitor, await visitor.question())
            except Error as error:
                await visitor.reply(Reply(problem=str(error)))
            except codec.MalformedMessage:
                await visitor.reply(Reply(problem="the job's agent is of an earlier release, and does not know that"))
            except Exception as error:
                await visitor.reply(Reply(problem=f"the job's agent could not do that: {headline_of(error)}"))

    async def _answer(self, visitor: "_Visitor", question: Question) -> None:
        attempt = self._attempt()
        if question.about == "workplace":
            await visitor.reply(self._workplace(attempt, question.ranks[0]))
        elif not attempt.busy:
            raise Error("the job is between two attempts. Try again in a moment")
        elif question.about == "stacks":
            await visitor.reply(Reply(stacks=tuple(stacks.look_at(attempt.pids()))))
        elif question.about == "save":
            await visitor.reply(Reply(step=_ask_for_commit(attempt)))
        elif question.about == "debug":
            stopped = self.breakpoints.take(question.ranks[0])
            with contextlib.suppress(OSError):  # the debugger then finds that it has left, and waits for another
                await visitor.reply(Reply())
            breakpoints.hand_over(stopped, visitor.connection)
        else:
            with tempfile.TemporaryDirectory(dir=self._scratch_dir) as folder:
                taken = await self._profiles.take(attempt, question.ranks, question.steps, Path(folder), visitor.keep)
                await visitor.reply(Reply(traces=tuple(trace for trace, _ in taken)))
                for _, path in taken:
                    with path.open("rb") as file:
                        await self._loop.sock_sendfile(visitor.connection, file)

    def _workplace(self, attempt: Attempt, rank: int) -> Reply:
        """Without a worker's own variables. With those, a script that is run there would join the job."""
        pid = attempt.pids().get(rank)
        more = {"DDPJOB_EXEC_OUTPUT": self._config.output_dir, "DDPJOB_EXEC_PID": str(pid or "")}
        return Reply(folder=str(Path.cwd()), environment={**os.environ, **more})


def _ask_for_commit(attempt: Attempt) -> int:
    if (first := attempt.connected().get(0)) is None or not first.can_pause:
        raise Error("rank 0 is not in a loop that ddpjob saves. Try again once it trains")
    first.counters.commit_wanted = 1
    return first.step


class _Visitor:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self._loop = asyncio.get_running_loop()
        self._told_at = time.monotonic()

    async def question(self) -> Question:
        line = b""
        while not line.endswith(b"\n") and len(line) < _QUESTION_BYTES:
            if not (more := await self._loop.sock_recv(self.connection, _QUESTION_BYTES)):
                break
            line += more
        return codec.decode(Question, line)

    async def reply(self, reply: Reply) -> None:
        await self._loop.sock_sendall(self.connection, f"{codec.encode(reply)}\n".encode())

    async def keep(self) -> None:
        """Raises OSError if the visitor has left."""
        if time.monotonic() > self._told_at + _SIGN_OF_LIFE_SECONDS:
            self._told_at = time.monotonic()
            await self._loop.sock_sendall(self.connection, b"\n")
