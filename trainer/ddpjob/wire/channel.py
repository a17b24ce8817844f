"""Sends typed messages over a socket, as between a worker and its agent.

Over a Unix socket a message can carry open files. That is how a worker gets the agent's shared memory.
"""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from typing import TypeVar

from ddpjob.wire import codec

SOCKET_VARIABLE = "DDPJOB_AGENT_SOCKET"

_LENGTH = struct.Struct("<I")
_MAX_FILES = 8
_KINDS: dict[str, type["Message"]] = {}


class Message:
    """The base of the dataclasses that travel. Each is sent as JSON, with its name under "event"."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__.lower()] = cls


Expected = TypeVar("Expected", bound=Message)


def frame(message: Message) -> bytes:
    body = json.dumps(message, default=_fields_of).encode()
    return _LENGTH.pack(len(body)) + body


def _fields_of(record: object) -> dict[str, object]:
    return {"event": type(record).__name__.lower(), **vars(record)} if isinstance(record, Message) else vars(record)


def address_of(name: str) -> str:
    """An abstract address: it needs no writable folder, and a killed agent leaves no file behind."""
    return "\0" + name


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, name: str) -> "Channel":
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the script has set
        connection.connect(address_of(name))
        return cls(connection)

    def send(self, message: Message, files: Sequence[int] = ()) -> None:
        data = frame(message)
        with self._sending:
            sent = socket.send_fds(self.socket, [data], files) if files else 0
            if sent < len(data):
                self.socket.sendall(data[sent:])

    def receive(self) -> tuple[Message, list[int]]:
        """Raises EOFError when the other side is gone, or MalformedMessage."""
        try:
            head, files, _, _ = socket.recv_fds(self.socket, _LENGTH.size, _MAX_FILES)
            (length,) = _LENGTH.unpack(head + self._read(_LENGTH.size - len(head)))
            body = self._read(length)
        except OSError as error:
            raise EOFError from error
        try:
            kind = _KINDS[json.loads(body)["event"]]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise codec.MalformedMessage("of no known kind") from None
        return codec.decode(kind, body), files

    def ask(self, question: Message, kind: type[Expected]) -> tuple[Expected, list[int]]:
        """Waits for an answer of that kind. One to an earlier question, which came too late, is passed over."""
        self.send(question)
        while True:
            answer, files = self.receive()
            if isinstance(answer, kind):
                return answer, files

    def close(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            more = self.socket.recv(count - len(data))
            if not more:
                raise EOFError
            data += more
        return data
