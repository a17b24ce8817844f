"""The Unix socket on which an agent hears from its workers and the other processes that it has started.

A caller gets the node's snapshots and can have a worker started, so strangers must be kept out. But the socket is
abstract and has no file permissions: every process in the network namespace can reach it, and with `hostNetwork` that
is the whole machine. So the agent hangs up on every process that is not its own descendant.
"""

import asyncio
import os
import socket
import struct
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ddpjob.agent.output import say
from ddpjob.agent.spawn import processes
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.wire.channel import Channel, Message, address_of
from ddpjob.wire.codec import MalformedMessage
from ddpjob.wire.messages import Gone

_CREDENTIALS = struct.Struct("iII")


@dataclass(eq=False)
class Caller:
    channel: Channel
    pid: int
    # Set by the handler, to know the caller again.
    known_as: JoinedWorker | None = None


class Listener:
    def __init__(self, handle: Callable[[Caller, Message], None], fail: Callable[[str], None]) -> None:
        """`handle` gets `Gone` when a caller hangs up. `fail` is told when a worker may be left without its agent."""
        self.name = f"ddpjob-{uuid.uuid4().hex}"
        self._handle = handle
        self._fail = fail
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(address_of(self.name))
        self._socket.listen(256)
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        pid, _, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if not processes.is_descendant(pid):
            connection.close()
            return
        connection.settimeout(1.0)
        self._loop.add_reader(connection, self._read, Caller(Channel(connection), pid))

    def _read(self, caller: Caller) -> None:
        try:
            message, files = caller.channel.receive()
            for file in files:  # files travel only the other way
                os.close(file)
            self._handle(caller, message)
        except EOFError:
            self._hang_up(caller)
        except MalformedMessage as error:
            say(problem := f"process {caller.pid} has sent its agent a message that is {error}")
            if caller.known_as is not None:
                self._fail(problem)
            self._hang_up(caller)
        except Exception as error:
            if processes.is_alive(caller.pid):  # or its death is the cause, and is noticed by itself
                say(problem := f"the agent could not answer a worker: {error!r}\n{traceback.format_exc()}")
                self._fail(problem)
            self._hang_up(caller)

    def _hang_up(self, caller: Caller) -> None:
        self._loop.remove_reader(caller.channel.socket)
        caller.channel.close()
        self._handle(caller, Gone())
