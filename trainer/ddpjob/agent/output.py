"""Passes a child's output through unchanged, by whole lines so that ranks do not cut into each other's."""

import contextlib
import os
import select
import threading
import time

from ddpjob.protocol import MAX_MESSAGE_CHARACTERS

_READ_BYTES = 65536
# A prompt or a progress bar never ends its line.
_PARTIAL_LINE_SECONDS = 0.1
_THREAD_NAME = "ddpjob-output"
_writing = threading.Lock()


def say(message: str) -> None:
    """The agent's own words."""
    with contextlib.suppress(OSError):
        os.write(2, f"ddpjob: {message}\n".encode(errors="replace"))


def finish(seconds: float) -> None:
    """Gives a slow reader time to take the end of the output."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0, deadline - time.monotonic()))


class Pipe:
    """Has a thread of its own, so that a flood or a slow reader holds up the writer and never the agent."""

    def __init__(self, destination: int) -> None:
        self._source, self.inlet = os.pipe()
        self._destination = destination
        self._tail = b""
        self._thread = threading.Thread(target=self._pump, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def drain(self, seconds: float) -> None:
        """Waits for the end of the output, which a child of the writer can put off."""
        self._thread.join(seconds)

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace").strip()

    def _pump(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        held = b""
        while True:
            if held and not readable.poll(_PARTIAL_LINE_SECONDS * 1000):
                self._write(held)
                held = b""
            if not (data := os.read(self._source, _READ_BYTES)):
                break
            self._tail = (self._tail + data)[-MAX_MESSAGE_CHARACTERS:]
            held += data
            end = len(held) if len(held) > 2 * _READ_BYTES else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            self._write(held[:end])
            held = held[end:]
        self._write(held)
        os.close(self._source)

    def _write(self, data: bytes) -> None:
        with _writing, contextlib.suppress(OSError):  # a closed terminal is no reason to stop training
            while data:
                # Agents on one machine share a pipe, which keeps only writes up to PIPE_BUF in one piece.
                end = data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or len(data)
                try:
                    data = data[os.write(self._destination, data[:end]) :]
                except BlockingIOError:
                    select.select([], [self._destination], [])
