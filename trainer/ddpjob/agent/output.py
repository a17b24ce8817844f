"""Passes what the agent's child processes print on to the agent's own output, which is the pod's log.

It writes whole lines, unchanged, so that one rank's output does not land in the middle of another's line.
"""

import contextlib
import os
import select
import threading
import time
from typing import ClassVar

from ddpjob.agent.kept_output import KeptOutput, Stream
from ddpjob.wire.log_files import ATTEMPT_EVERY_LINES, ATTEMPT_LINE
from ddpjob.wire.protocol import SPEAKER_EVERY_LINES, SPEAKER_LINE, AgentConfig

_READ_BYTES = 65536
# A prompt or a progress bar never ends its line.
_PARTIAL_LINE_SECONDS = 0.1
_THREAD_NAME = "ddpjob-output"
# How long an agent that exits waits for a volume to take the last lines.
_KEEP_SECONDS = 3


def say(message: str) -> None:
    """The agent's own words."""
    line = f"ddpjob: {message}\n".encode(errors="replace")
    if (console := Console.keeping) is not None:
        console.keep(console.own_words, line)
    with contextlib.suppress(OSError):
        os.write(2, line)


def finish(seconds: float) -> None:
    """Gives a slow reader time to take the end of the output."""
    deadline = time.monotonic() + seconds
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0, deadline - time.monotonic()))
    if Console.keeping is not None and Console.keeping.kept is not None:
        Console.keeping.kept.wait(_KEEP_SECONDS)


class Console:
    """The agent's standard output and error, which all its children share."""

    # The one that has begun an attempt. An agent has no other.
    keeping: ClassVar["Console | None"] = None

    def __init__(self, names_speakers: bool, has_several_workers: bool) -> None:
        self._names_speakers = names_speakers
        # A pod's log keeps no order between the two streams, so a line would land under another rank's name.
        self._has_one_stream = names_speakers and has_several_workers
        self._writing = threading.Lock()
        self._speaker: str | None = None
        self._lines = 0
        self._is_in_a_line = False
        # By destination: the attempt that was named last, and the lines since.
        self._named: dict[int, tuple[int, int]] = {}
        self.kept: KeptOutput | None = None
        self.own_words = Stream(0, "agent 0")

    def begin_attempt(self, config: AgentConfig, attempt: int, node_rank: int) -> None:
        """From here on, output is kept in the output folder too."""
        self.kept = self.kept or KeptOutput(config)
        self.kept.begin_attempt(attempt, is_first_node=node_rank == 0)
        self.own_words, Console.keeping = Stream(attempt, f"agent {node_rank}"), self

    def keep(self, stream: Stream, data: bytes | None) -> None:
        if self.kept is not None:
            self.kept.add(stream, data)

    def write(self, destination: int, speaker: str, data: bytes, attempt: int = 0) -> None:
        destination = 1 if self._has_one_stream else destination
        with self._writing, contextlib.suppress(OSError):  # a closed terminal is no reason to stop training
            if self._names_speakers and data:
                heading = self._attempt_heading(destination, attempt, data.count(b"\n"))
                data = heading + b"".join(self._introduced(speaker, line) for line in data.splitlines(keepends=True))
            while data:
                # Agents on one machine share a pipe, which keeps only writes up to PIPE_BUF in one piece.
                end = data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or len(data)
                try:
                    data = data[os.write(destination, data[:end]) :]
                except BlockingIOError:
                    select.select([], [destination], [])

    def _attempt_heading(self, destination: int, attempt: int, lines: int) -> bytes:
        named, since = self._named.get(destination, (0, 0))
        is_due = attempt != named or (attempt > 0 and since >= ATTEMPT_EVERY_LINES and not self._is_in_a_line)
        self._named[destination] = attempt, lines if is_due else since + lines
        if not is_due:
            return b""
        heading, self._is_in_a_line = "\n" * self._is_in_a_line + ATTEMPT_LINE.format(attempt) + "\n", False
        return heading.encode()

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
        self._console, self._destination, self._speaker = console, destination, speaker
        own = console.own_words
        self._stream = Stream(own.attempt, own.speaker if speaker == "torchrun" else speaker)
        self._tail = b""
        self._thread = threading.Thread(target=self._pump, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def drain(self, seconds: float) -> None:
        """Waits for the end of the output, which a child of the writer can put off."""
        self._thread.join(seconds)

    def keep_unseen(self, text: str) -> None:
        """For the output folder alone."""
        self._console.keep(Stream(self._stream.attempt, self._stream.speaker), f"{text}\n".encode(errors="replace"))

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace").strip()

    def _write(self, data: bytes) -> None:
        self._console.write(self._destination, self._speaker, data, self._stream.attempt)

    def _pump(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        held = b""
        while True:
            if held and not readable.poll(_PARTIAL_LINE_SECONDS * 1000):
                self._write(held)
                held = b""
            data = os.read(self._source, _READ_BYTES)
            self._console.keep(self._stream, data or None)
            if not data:
                break
            self._tail = (self._tail + data)[-_READ_BYTES:]
            held += data
            end = len(held) if len(held) > 2 * _READ_BYTES else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
            self._write(held[:end])
            held = held[end:]
        self._write(held)
        os.close(self._source)
