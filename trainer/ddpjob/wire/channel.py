"""JSON messages, with open files attached, over a Unix socket."""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

SOCKET_VARIABLE = "DDPJOB_AGENT_SOCKET"

_LENGTH = struct.Struct("<I")
_MAX_FILES = 8

Message = dict[str, Any]


def frame(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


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
        """Raises EOFError when the other side is gone."""
        try:
            head, files, _, _ = socket.recv_fds(self.socket, _LENGTH.size, _MAX_FILES)
            (length,) = _LENGTH.unpack(head + self._read(_LENGTH.size - len(head)))
            return json.loads(self._read(length)), files
        except OSError as error:
            raise EOFError from error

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
