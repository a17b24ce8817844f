"""Passes a child's output through unchanged, by whole lines so that ranks do not cut into each other's."""

import contextlib
import functools
import os
import select
import threading
import time

from ddpjob.wire.protocol import SPEAKER_EVERY_LINES, SPEAKER_LINE

_READ_BYTES = 65536
# A prompt or a progress bar never ends its line.
_PARTIAL_LINE_SECONDS = 0.1
_THREAD_NAME = "ddpjob-output"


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


class Console:
    """The agent's standard output and error, which all its children share."""

    def __init__(self, names_speakers: bool, has_several_workers: bool) -> None:
        self._names_speakers = names_speakers
        # A pod's log keeps no order between the two streams, so a line would land under another rank's name.
        self._has_one_stream = names_speakers and has_several_workers
        self._writing = threading.Lock()
        self._speaker: str | None = None
        self._lines = 0
        self._is_in_a_line = False

    def write(self, destination: int, speaker: str, data: bytes) -> None:
        destination = 1 if self._has_one_stream else destination
        with self._writing, contextlib.suppress(OSError):  # a closed terminal is no reason to stop training
            if self._names_speakers:
                data = b"".join(self._introduced(speaker, line) for line in data.splitlines(keepends=True))
            while data:
                # Agents on one machine share a pipe, which keeps only writes up to PIPE_BUF in one piece.
                end = data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or len(data)
                try:
                    data = data[os.write(destination, data[:end]) :]
                except BlockingIOError:
                    select.select([], [destination], [])

    def _introduced(self, speaker: str, line: bytes) -> bytes:
        heading = ""
        if speaker != self._speaker or (self._lines >= SPEAKER_EVERY_LINES and not self._is_in_a_line):
            heading = "\n" * self._is_in_a_line + SPEAKER_LINE.format(speaker) + "\n"
            self._speaker, self._lines = speaker, 0
        self._is_in_a_line = not line.endswith(b"\n")
        self._lines += not self._is_in_a_line
        return heading.encode() + line


class Pipe:
    """Has a thread of its own, so that a flood or a slow reader holds up the writer and never the agent."""

    def __init__(self, console: Console, destination: int, speaker: str) -> None:
        self._source, self.inlet = os.pipe()
        self._write = functools.partial(console.write, destination, speaker)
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
            self._tail = (self._tail + data)[-_READ_BYTES:]
            held += data
            end = len(held) if len(held) > 2 * _READ_BYTES else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            self._write(held[:end])
            held = held[end:]
        self._write(held)
        os.close(self._source)
