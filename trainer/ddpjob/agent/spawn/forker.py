"""The agent's end of the warm process."""

import asyncio
import itertools
import os
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpjob.agent.output import Console, Pipe, say
from ddpjob.agent.setup import requirements
from ddpjob.agent.spawn import processes
from ddpjob.wire.channel import Channel, Message
from ddpjob.wire.protocol import AgentConfig


@dataclass(eq=False)
class Child:
    stdout: Pipe
    stderr: Pipe
    pid: int | None = None
    exit_code: int | None = None
    ended_at: float = 0.0
    # It ended because we killed it, so its exit says nothing about the fault.
    killed: bool = False

    @property
    def alive(self) -> bool:
        return self.pid is not None and self.exit_code is None


class Forker:
    def __init__(
        self,
        config: AgentConfig,
        environment: Mapping[str, str],
        scratch_dir: Path,
        console: Console,
        on_change: Callable[[], None],
    ) -> None:
        self.ready = False
        self.problem: str | None = None
        self.dead = False
        # Nothing is left below the warm process.
        self.clear = True
        self._console = console
        self._on_change = on_change
        self._tags = itertools.count()
        self._children: dict[int, Child] = {}
        self._killing = False
        ours, theirs = socket.socketpair()
        with theirs:
            command = processes.python_command("ddpjob.agent.spawn.warm")
            imports = "torch" if config.uses_torchrun else "bare"
            installs = [config.requirements, str(requirements.lock_file(config))] if config.requirements else []
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(scratch_dir), imports, *installs],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        asyncio.get_running_loop().add_reader(ours, self._read)

    def fork(
        self, do: str, name: str, speaker: str, arguments: list[str], environment: Mapping[str, str], **more: Any
    ) -> Child:
        tag, child = next(self._tags), Child(Pipe(self._console, 1, speaker), Pipe(self._console, 2, speaker))
        self._children[tag] = child
        self.clear = False
        request = {"do": do, "tag": tag, "name": name, "arguments": arguments, "environment": environment, **more}
        inlets = [child.stdout.inlet, child.stderr.inlet]
        self._send(request, inlets)
        for inlet in inlets:
            os.close(inlet)
        return child

    def kill(self, spare: Collection[int] = ()) -> None:
        self._send({"do": "kill", "spare": list(spare)}, [])

    def close(self) -> None:
        """Ends the warm process and all below it."""
        if self.dead:
            return
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self._channel.close()
        self._process.kill()
        self._process.wait()
        if not processes.end_descendants(seconds=10):
            # They still hold their GPUs. The operator replaces this pod, and prefers another node.
            say("a worker cannot be killed, so this node gives up")
            os._exit(1)
        for child in self._children.values():
            child.exit_code, child.killed = -9, True
        self.ready, self.dead, self.clear = False, True, True

    def _send(self, request: Message, files: list[int]) -> None:
        try:
            self._channel.send(request, files)
        except OSError:
            self.close()

    def _read(self) -> None:
        try:
            self._handle(self._channel.receive()[0])
        except EOFError:
            if not self.ready:
                self.problem = (
                    f"the warm process ended with code {self._process.wait()} while it imported torch. "
                    "Check that `python3 -c 'import torch'` works there, and that the memory limit allows it."
                )
            self.close()
        self._on_change()

    def _handle(self, message: Message) -> None:
        match message["event"]:
            case "ready":
                self.problem = message["problem"]
                self.ready = self.problem is None
            case "started":
                self._children[message["tag"]].pid = message["pid"]
            case "exited":
                for tag, child in list(self._children.items()):
                    if child.pid == message["pid"]:
                        child.exit_code, child.ended_at = message["code"], time.time()
                        child.killed = self._killing and child.exit_code == -9
                        del self._children[tag]
            case "killing":
                self._killing = True
            case "killed":
                self._killing = False
                self.clear = message["all"]
