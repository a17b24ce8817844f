"""The standard input and output of a command in a pod, over the API server's WebSocket.

The Kubernetes client's own stream gathers all that has arrived in memory, so it cannot carry a model.
"""

import contextlib
import io
import json
from typing import Any

from ddpjob_operator.errors import Unreachable

_INPUT, _OUTPUT, _ERRORS, _STATUS = b"\0", b"\1", b"\2", b"\3"
_SILENCE_SECONDS = 300


class ExecStream(io.RawIOBase):
    def __init__(self, websocket: Any) -> None:
        self._websocket = websocket
        self._websocket.settimeout(_SILENCE_SECONDS)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def set_timeout(self, seconds: float | None) -> None:
        self._websocket.settimeout(seconds)

    def wait_for_end(self) -> tuple[int, bytes, bytes]:
        """The command's exit code, standard output and standard error."""
        self.set_timeout(None)
        channels = {_OUTPUT: bytearray(), _ERRORS: bytearray(), _STATUS: bytearray()}
        while message := self._receive():
            channels[message[:1]] += message[1:]
        status = json.loads(channels[_STATUS] or "{}")
        codes = [
            each["message"] for each in status.get("details", {}).get("causes", []) if each.get("reason") == "ExitCode"
        ]
        if status.get("status") != "Success" and not codes:
            raise _broken(status.get("message", "the command has no exit code"))
        return int(codes[0]) if codes else 0, bytes(channels[_OUTPUT]), bytes(channels[_ERRORS])

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if not (message := self._receive()):
                return 0
            if message[:1] == _OUTPUT:
                self._unread = memoryview(message)[1:]
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def write(self, data: Any) -> int:
        try:
            self._websocket.send_binary(_INPUT + bytes(data))
        except Exception as error:
            raise _broken(error) from None
        return len(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._websocket.shutdown()
        super().close()

    def _receive(self) -> bytes:
        try:
            return self._websocket.recv() or b""
        except Exception as error:  # the library has its own, beside OSError
            raise _broken(error) from None


def _broken(error: object) -> Unreachable:
    return Unreachable(f"the connection to the pod has broken off: {error}. Try again")
