"""The standard input and output of a command in a pod, over the API server's WebSocket.

The Kubernetes client's own stream gathers all that has arrived in memory, so it cannot carry a model.
"""

import contextlib
import io
from typing import Any

from ddpjob_operator.errors import Unreachable

_INPUT, _OUTPUT = b"\0", b"\1"
_SILENCE_SECONDS = 300


class ExecStream(io.RawIOBase):
    def __init__(self, websocket: Any) -> None:
        self._websocket = websocket
        self._websocket.settimeout(_SILENCE_SECONDS)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            try:
                message = self._websocket.recv()
            except Exception as error:  # the library has its own, beside OSError
                raise _broken(error) from None
            if not message:
                return 0
            if message[:1] == _OUTPUT:
                self._unread = memoryview(message)[1:]
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def write(self, data: Any) -> int:
        try:
            self._websocket.send_binary(_INPUT + data)
        except Exception as error:
            raise _broken(error) from None
        return len(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._websocket.shutdown()
        super().close()


def _broken(error: Exception) -> Unreachable:
    return Unreachable(f"the connection to the pod has broken off: {error}. Try again")
