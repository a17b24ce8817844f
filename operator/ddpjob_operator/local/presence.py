"""Lets other processes of the same user find a local run and steer it, since it has no API server to do that.

The run leaves a record of the job in its output folder, which stays after the run has ended. While it lasts, it also
has a private folder of sockets: one for orders to the run, and one for each agent, which commands such as `ddpjob
stacks` connect to.
"""

import asyncio
import contextlib
import json
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ddpjob_operator.errors import Error

# Only its owner may read it, since a spec's `env` may hold secrets.
RECORD_FILE = ".job.json"
_PREFIX = "ddpjob-run-"
_OWN_SOCKET, _OUTPUT_LINK = "run", "output"
_ANSWER_SECONDS = 10


class PastEvent(BaseModel):
    time: datetime
    reason: str
    message: str
    warning: bool


class RunRecord(BaseModel):
    # A DDPJob without its status.
    job: dict[str, Any]
    # Where the run was started, and with which Python.
    folder: str
    python: str
    output: str
    sockets: str
    events: list[PastEvent]


class Order(BaseModel):
    # Fields of the spec.
    change: dict[str, Any] = {}
    # Save, and exit.
    end: bool = False


def agent_socket(sockets: Path, pod: str) -> Path:
    """By the end of the node's name, since a socket's path has at most 107 bytes."""
    return sockets / pod.rpartition("-")[2]


@contextlib.asynccontextmanager
async def announce(output: Path, obey: Callable[[Order], None]) -> AsyncIterator[Path]:
    """Gives the folder of sockets. `obey` may raise Error."""

    async def hear(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            try:
                obey(Order.model_validate_json(await reader.readline()))
                writer.write(b"null\n")
            except Error as error:
                writer.write(f"{json.dumps(str(error))}\n".encode())

    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        contextlib.ExitStack() as undo,
    ):
        with contextlib.suppress(OSError):  # TMPDIR may be too long for a socket, which each agent then says
            Path(name, _OUTPUT_LINK).symlink_to(output)
            undo.callback((await asyncio.start_unix_server(hear, Path(name, _OWN_SOCKET))).close)
        yield Path(name)


def connect(path: Path) -> socket.socket | None:
    """None if no process of this user listens there."""
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        if path.parent.lstat().st_uid == os.getuid():
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(path))
            return connection
    connection.close()
    return None


def is_live(sockets: Path, output: Path) -> bool:
    """A copy of an output folder names the same sockets, and is not live."""
    if (connection := connect(sockets / _OWN_SOCKET)) is not None:
        connection.close()
    return connection is not None and (sockets / _OUTPUT_LINK).resolve() == output.resolve()


def send(sockets: Path, order: Order) -> bool:
    """False if the run is gone. Raises Error if it refuses."""
    if (connection := connect(sockets / _OWN_SOCKET)) is None:
        return False
    try:
        with connection, connection.makefile("rb") as answers:
            connection.sendall(f"{order.model_dump_json()}\n".encode())
            problem = json.loads(answers.readline())
    except (OSError, ValueError):
        raise Error("the job's `ddpjob run` does not answer. If it was stopped with Ctrl-Z, let it go on") from None
    if problem is not None:
        raise Error(problem)
    return True


def live_outputs() -> list[Path]:
    """The output folders of this user's runs."""
    folders = Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")
    return sorted({(each / _OUTPUT_LINK).resolve() for each in folders if is_live(each, each / _OUTPUT_LINK)})
