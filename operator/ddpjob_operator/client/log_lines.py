"""Parses a pod's output into `LogLine`s, each with its rank and its attempt.

The pod's agent merges its workers' output into one stream. It inserts a marker line to say which rank prints next, or
which attempt begins.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from ddpjob.wire.log_files import ATTEMPT_LINE
from ddpjob.wire.protocol import SPEAKER_LINE

_SPEAKER = re.compile(SPEAKER_LINE.format(r"((?:rank|node) \d+|torchrun)"))
_ATTEMPT = re.compile(ATTEMPT_LINE.format(r"(\d{1,9})"))
_READ_BYTES = 65536


@dataclass(frozen=True)
class LogLine:
    """One line that a job has printed. `str(line)` gives its text with its source in front."""

    text: str
    """The line, without its line ending."""
    source: str
    """Who printed the line.

    - `"rank 3"`: a worker.
    - `"node 1"`: a job's `command` that starts several workers itself, so that their lines cannot be told apart.
    - `"pod 1"`: the agent, which is ddpjob's own process in that pod.
    - `"job"`: a warning about the whole job.
    """
    pod: str
    """The name of the pod that printed the line. It is empty if the source is `"job"`."""
    is_partial: bool = False
    """Whether the line has no line ending yet, as with a progress bar that redraws itself. Only the live view of
    `ddpjob run` gets such lines, and a client's `logs` yields none."""
    attempt: int | None = None
    """The attempt that printed the line. An attempt is one start of the job's workers, and the first has the number 1.
    It is `None` before a pod's first attempt, and where only the end of the pod's log was read."""

    def is_from(self, rank: int | None, attempt: int | None = None) -> bool:
        """Tells whether the line comes from a given rank and attempt.

        Args:
            rank: The rank, or `None` for any source.
            attempt: The attempt, or `None` for any.

        Returns:
            True if the line matches both.
        """
        return (rank is None or self.source == f"rank {rank}") and attempt in (None, self.attempt)

    def __str__(self) -> str:
        return f"[{self.source}] {self.text}"


@dataclass(frozen=True)
class LogQuery:
    # Only this many of the past lines that match.
    tail: int | None = None
    rank: int | None = None
    attempt: int | None = None
    # What a line must contain, in any case.
    text: str = ""

    @property
    def is_selective(self) -> bool:
        return self.rank is not None or self.attempt is not None or bool(self.text)

    def takes(self, line: LogLine) -> bool:
        return line.is_from(self.rank, self.attempt) and self.text.lower() in line.text.lower()


class Speakers:
    def __init__(self, pod: str, index: int) -> None:
        self._pod = pod
        self._own = self._speaker = f"pod {index}"
        self._attempt: int | None = None

    def read(self, raw: bytes, is_partial: bool = False) -> LogLine | None:
        # As on a terminal, a carriage return starts the line over.
        text = raw.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="replace")
        if heading := _SPEAKER.fullmatch(text):
            self._speaker = self._own if heading[1] == "torchrun" else heading[1]
            return None
        if heading := _ATTEMPT.fullmatch(text):
            self._attempt = int(heading[1])
            return None
        source = self._own if text.startswith("ddpjob: ") else self._speaker
        return LogLine(text, source, self._pod, is_partial, self._attempt)


def lines_of(pipe: IO[bytes], pod: str, index: int) -> Iterator[LogLine]:
    """`pipe` is unbuffered, so that a read returns what there is."""
    speakers, rest = Speakers(pod, index), b""
    while data := pipe.read(_READ_BYTES):
        *whole, rest = (rest + data).split(b"\n")
        rest = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        yield from filter(None, map(speakers.read, whole))
        if rest and (partial := speakers.read(rest[-_READ_BYTES:], is_partial=True)):
            yield partial
    if rest and (last := speakers.read(rest)):
        yield last
