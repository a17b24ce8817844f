"""The agent's handle on the warm process (`warm.py`), which has imported torch and forks the workers.

`Forker` starts that process, sends it orders to fork and to kill, and records which children have started and exited.
"""

import asyncio
import enum
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ddpjob.agent.output import Console, Pipe, say
from ddpjob.agent.setup import requirements
from ddpjob.agent.spawn import accelerate_launch, processes
from ddpjob.agent.spawn.orders import Dropped, Exited, Fork, Kill, Killed, Killing, Note, Ready, Started
from ddpjob.wire.channel import Channel, Message
from ddpjob.wire.protocol import AgentConfig


@dataclass(eq=False)
class Child:
    name: str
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


class Phase(enum.Enum):
    IMPORTING = enum.auto()
    # Nothing is left below the warm process.
    CLEAR = enum.auto()
    FORKED = enum.auto()
    KILLING = enum.auto()
    DEAD = enum.auto()


def _for_standbys(config: AgentConfig) -> list[str]:
    """The output folder, and the program if it is to have standbys. Its arguments are the agent's own."""
    # Accelerate's launcher is patched while it is imported, and trains in other processes.
    has_standbys = config.warm_start and config.uses_torchrun and config.target not in accelerate_launch.MODULES
    return [config.output_dir, *([config.entry, config.target, *sys.argv[1:]] if has_standbys else [])]


class Forker:
    def __init__(
        self,
        config: AgentConfig,
        environment: Mapping[str, str],
        scratch_dir: Path,
        console: Console,
        on_change: Callable[[], None],
    ) -> None:
        self.phase = Phase.IMPORTING
        self.problem: str | None = None
        self._console = console
        self._on_change = on_change
        self._children: list[Child] = []
        ours, theirs = socket.socketpair()
        with theirs:
            command = processes.python_command("ddpjob.agent.spawn.warm")
            imports = "torch" if config.uses_torchrun else "bare"
            installs = [config.requirements, str(requirements.lock_file(config))] if config.requirements else ["", ""]
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(scratch_dir), imports, *installs, *_for_standbys(config)],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        asyncio.get_running_loop().add_reader(ours, self._read)

    @property
    def ready(self) -> bool:
        return self.phase not in (Phase.IMPORTING, Phase.DEAD)

    def fork(self, request: Fork, speaker: str) -> Child:
        child = Child(request.name, Pipe(self._console, 1, speaker), Pipe(self._console, 2, speaker))
        self._children.append(child)
        if self.phase is Phase.CLEAR:
            self.phase = Phase.FORKED
        inlets = [child.stdout.inlet, child.stderr.inlet]
        self._send(request, inlets)
        for inlet in inlets:
            os.close(inlet)
        return child

    def kill(self, spare: Collection[int] = ()) -> None:
        self._send(Kill(list(spare)), [])

    def close(self) -> None:
        """Ends the warm process and all below it."""
        if self.phase is Phase.DEAD:
            return
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self._channel.close()
        self._process.kill()
        self._process.wait()
        if not processes.end_descendants(seconds=10):
            # They still hold their GPUs. The operator replaces this pod, and prefers another node.
            say("a worker cannot be killed, so this node gives up")
            os._exit(1)
        for child in self._children:
            child.exit_code, child.killed = -9, True
        self.phase = Phase.DEAD

    def _unstarted(self, name: str) -> Child:
        return next(child for child in self._children if child.pid is None and child.name == name)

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
        match message:
            case Ready(problem):
                self.problem = problem
                self.phase = Phase.IMPORTING if problem else Phase.CLEAR
            case Started(pid, name):
                self._unstarted(name).pid = pid
            case Dropped(name):
                child = self._unstarted(name)
                child.exit_code, child.ended_at, child.killed = -9, time.time(), True
                self._children.remove(child)
            case Note(text):
                say(text)
            case Exited(pid, code):
                for child in [child for child in self._children if child.pid == pid]:
                    child.exit_code, child.ended_at = code, time.time()
                    child.killed = self.phase is Phase.KILLING and code == -9
                    self._children.remove(child)
            case Killing():
                self.phase = Phase.KILLING
            case Killed(none_is_left):
                self.phase = Phase.CLEAR if none_is_left else Phase.FORKED
