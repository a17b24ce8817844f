"""Starts, observes and ends the child processes that stand in for pods in a local run. Each is one node's agent."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentConfig
from ddpjob_operator.lifecycle.situation import Cause, Node, reason_for_exit

_OUTPUT_SECONDS = 5

# Reads an agent's output to its end, on a thread. It also gets the node's name and index.
ReadOutput = Callable[[IO[bytes], str, int], None]


@dataclass
class _Agent:
    process: asyncio.subprocess.Process
    token: str
    waiter: asyncio.Task[int]
    deleted: bool = False


class Agents:
    def __init__(self, folder: Path, on_change: Callable[[], None], read_output: ReadOutput | None) -> None:
        self._folder = folder
        self._read_output = read_output
        self._readers: list[threading.Thread] = []
        self._on_change = on_change
        self._agents: dict[str, _Agent] = {}

    async def start(
        self, name: str, index: int, config: AgentConfig, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        output = self._read_output and self._pipe_to(self._read_output, name, index)
        # In a session of its own, so that Ctrl-C reaches us alone and becomes a planned stop.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", protocol.AGENT_PROGRAM, *arguments),
            env={
                **environment,
                protocol.CONFIG_VARIABLE: protocol.encode(config),
                protocol.ADDRESS_VARIABLE: "127.0.0.1",
            },
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=self._folder,
            start_new_session=True,
        )
        if output is not None:
            os.close(output)
        agent = self._agents[name] = _Agent(process, secrets.token_urlsafe(), asyncio.create_task(process.wait()))
        agent.waiter.add_done_callback(lambda _: self._on_change())
        assert process.stdin is not None
        process.stdin.write(f"{agent.token}\n".encode())

    def name_for(self, token: str) -> str | None:
        given = token.encode(errors="replace")
        return next(
            (name for name, agent in self._agents.items() if secrets.compare_digest(agent.token.encode(), given)), None
        )

    def observe(self) -> list[Node]:
        self._agents = {
            name: agent for name, agent in self._agents.items() if not (agent.deleted and agent.waiter.done())
        }
        nodes = []
        for name, agent in self._agents.items():
            node = Node(name, deleted=agent.deleted)
            if (code := agent.process.returncode) is not None:
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                reason = reason_for_exit(128 - code if code < 0 else code)
                node = dataclasses.replace(node, ended=True, cause=Cause(reason, f"the agent {ending}"))
            nodes.append(node)
        return nodes

    def delete(self, name: str, at_once: bool) -> None:
        agent = self._agents[name]
        agent.deleted = True
        with contextlib.suppress(ProcessLookupError):
            agent.process.send_signal(signal.SIGKILL if at_once else signal.SIGTERM)

    @property
    def any_running(self) -> bool:
        return any(not agent.waiter.done() for agent in self._agents.values())

    async def kill_all(self) -> None:
        """An agent's warm process then ends its workers."""
        for name in self._agents:
            self.delete(name, at_once=True)
        for agent in self._agents.values():
            await agent.waiter
            assert agent.process.stdin is not None
            agent.process.stdin.close()
        for reader in self._readers:
            reader.join(_OUTPUT_SECONDS)

    def _pipe_to(self, read_output: ReadOutput, name: str, index: int) -> int:
        outlet, inlet = os.pipe()

        def read() -> None:
            with os.fdopen(outlet, "rb", buffering=0) as pipe:
                read_output(pipe, name, index)

        self._readers = [*filter(threading.Thread.is_alive, self._readers), threading.Thread(target=read, daemon=True)]
        self._readers[-1].start()
        return inlet
