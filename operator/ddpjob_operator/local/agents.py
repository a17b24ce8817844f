"""Agents as child processes, in the part of pods."""

import asyncio
import contextlib
import dataclasses
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ddpjob import protocol
from ddpjob.protocol import AgentConfig
from ddpjob_operator.lifecycle.situation import Cause, Node


@dataclass
class _Agent:
    process: asyncio.subprocess.Process
    token: str
    waiter: asyncio.Task[int]
    deleted: bool = False


class Agents:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._agents: dict[str, _Agent] = {}

    async def start(
        self, name: str, config: AgentConfig, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        # In a session of its own, so that Ctrl-C reaches us alone and becomes a planned stop.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", protocol.AGENT_PROGRAM, *arguments),
            env={
                **environment,
                protocol.CONFIG_VARIABLE: protocol.encode(config),
                protocol.ADDRESS_VARIABLE: "127.0.0.1",
            },
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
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
                node = dataclasses.replace(node, ended=True, cause=Cause("PodLost", f"the agent {ending}"))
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
