"""The socket on which an agent hears from the processes of its own node."""

import asyncio
import os
import socket
import struct
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.wire.channel import Channel, Message, address_of
from ddpjob.wire.messages import Gone

_CREDENTIALS = struct.Struct("iII")


@dataclass(eq=False)
class Caller:
    channel: Channel
    pid: int
    # Set by the handler, to know the caller again.
    known_as: JoinedWorker | None = None


class Listener:
    def __init__(self, handle: Callable[[Caller, Message], None]) -> None:
        """`handle` gets `Gone` when a caller hangs up."""
        self.name = f"ddpjob-{uuid.uuid4().hex}"
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(address_of(self.name))
        self._socket.listen(256)
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        pid, user, _ = _CREDENTIALS.unpack(
            connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        # An abstract socket has no permissions of its own. In a pod, a command may have switched to any user.
        if user != os.getuid() and os.getpid() != 1:
            connection.close()
            return
        connection.settimeout(1.0)
        self._loop.add_reader(connection, self._read, Caller(Channel(connection), pid))

    def _read(self, caller: Caller) -> None:
        try:
            self._handle(caller, caller.channel.receive()[0])
        except (EOFError, OSError):
            self._loop.remove_reader(caller.channel.socket)
            caller.channel.close()
            self._handle(caller, Gone())
