"""Reaches an agent's Unix socket: directly on this machine, and through an `exec` into its pod on a cluster."""

import io
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ddpjob.wire.visits import SOCKET_PATH
from ddpjob_operator.client.inside import visitor_script
from ddpjob_operator.client.inside.visiting import SILENCE_SECONDS, Stream
from ddpjob_operator.errors import Error
from ddpjob_operator.local import presence
from ddpjob_operator.spec.job import TRAINER

if TYPE_CHECKING:
    from ddpjob_operator.client.connection import Connection


def visit_here(sockets: Path, pod: str) -> Stream:
    if (connection := presence.connect(presence.agent_socket(sockets, pod))) is None:
        raise Error(f"the agent {pod} takes no visitors from here. Run this as the user and on the machine of its run")
    with connection:  # which stays open for as long as its file does
        connection.settimeout(SILENCE_SECONDS)
        return Stream(connection.makefile("rwb"), connection.settimeout)


def visit_pod(connection: "Connection", pod: str) -> Stream:
    stream = connection.execute(f"{connection.core}/pods/{pod}", TRAINER, _script("python3", SOCKET_PATH))
    stream.set_timeout(SILENCE_SECONDS)
    return Stream(io.BufferedRWPair(stream, stream), stream.set_timeout)


def command_here(sockets: Path, pod: str, rank: int, command: Sequence[str]) -> list[str]:
    return [*_script(sys.executable, str(presence.agent_socket(sockets, pod))), str(rank), *command]


def command_in_pod(rank: int, command: Sequence[str]) -> list[str]:
    return [*_script("python3", SOCKET_PATH), str(rank), *command]


def run_here(sockets: Path, pod: str, rank: int, command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(command_here(sockets, pod, rank, command), stdin=subprocess.DEVNULL, capture_output=True)
    return subprocess.CompletedProcess(command, done.returncode, done.stdout, done.stderr)


def _script(python: str, socket_path: str) -> list[str]:
    return [python, "-I", "-c", Path(visitor_script.__file__).read_text(), socket_path]
