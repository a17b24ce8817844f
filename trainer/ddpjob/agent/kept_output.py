"""Copies what the workers print into the job's output folder, so that their logs outlive their pod.

One thread does all the writing. If the volume blocks or is full, lines are dropped, so that no worker waits for it.
"""

import collections
import contextlib
import dataclasses
import datetime
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ddpjob.errors import Error
from ddpjob.storage.buckets.client import Bucket
from ddpjob.wire.log_files import POD_VARIABLE, LogFile, folder_of_job
from ddpjob.wire.protocol import AgentConfig

# A rank's output of one attempt is in parts, so that the oldest can go, and a bucket is sent only the last one again.
PART_BYTES, PARTS = 2**20, 8
ATTEMPTS = 20
BACKLOG_BYTES = 16 * 2**20
_BYTES_OF_A_PIECE = 200
_LINE_BYTES = 2**16
# Each write opens and closes its file, since only that sends it to an NFS server.
_PAUSE_SECONDS = 0.2
# A script may refuse an output folder that is not empty, so ours are not the first files in it for this long.
_EMPTY_FOLDER_SECONDS = 60
_ATTEMPT = re.compile(r"attempt-(\d+)")


@dataclasses.dataclass(eq=False)
class Stream:
    """A child's standard output or error, or the agent's own words."""

    attempt: int
    speaker: str
    unfinished_line: bytes = b""


class _Piece(NamedTuple):
    stream: Stream
    time: float
    # None at the stream's end.
    data: bytes | None

    @property
    def weight(self) -> int:
        return len(self.data or b"") + _BYTES_OF_A_PIECE


class KeptOutput:
    def __init__(self, config: AgentConfig) -> None:
        self._job_folder = folder_of_job(config.job, config.job_uid)
        self._folder, self._uri = Path(config.output_dir, self._job_folder), config.output_uri
        self._output_dir = Path(config.output_dir)
        self._pod = os.environ.get(POD_VARIABLE, "")
        self._news = threading.Condition()
        self._backlog: collections.deque[_Piece] = collections.deque()
        self._backlog_bytes = 0
        self._dropped: collections.Counter[Stream] = collections.Counter()
        self._is_writing = False
        self._is_urgent = threading.Event()
        self._logs: dict[tuple[int, str], _Log] = {}
        self._tidying: threading.Thread | None = None
        threading.Thread(target=self._serve, name="ddpjob-kept-output", daemon=True).start()

    def begin_attempt(self, attempt: int, is_first_node: bool) -> None:
        """Removes the oldest attempts. Not on the writing thread, which a bucket's outage must not stop."""
        is_tidying = self._tidying is not None and self._tidying.is_alive()
        if attempt > ATTEMPTS and not is_tidying and (is_first_node or self._uri):
            arguments = (attempt - ATTEMPTS, is_first_node)
            self._tidying = threading.Thread(target=self._remove_up_to, args=arguments, daemon=True)
            self._tidying.start()

    def add(self, stream: Stream, data: bytes | None) -> None:
        """None ends the stream."""
        with self._news:
            self._backlog.append(piece := _Piece(stream, time.time(), data))
            self._backlog_bytes += piece.weight
            while self._backlog_bytes > BACKLOG_BYTES:
                oldest = self._backlog.popleft()
                self._backlog_bytes -= oldest.weight
                self._dropped[oldest.stream] += len(oldest.data or b"")
            self._news.notify_all()
        if data is None or self._backlog_bytes > PART_BYTES:
            self._is_urgent.set()

    def wait(self, seconds: float) -> bool:
        """Until all is written, or left out."""
        self._is_urgent.set()
        with self._news:
            return self._news.wait_for(lambda: not (self._backlog or self._is_writing), seconds)

    def _serve(self) -> None:
        with self._news:
            self._news.wait_for(lambda: self._backlog)
        deadline = time.monotonic() + _EMPTY_FOLDER_SECONDS
        while self._is_output_empty() and time.monotonic() < deadline and not self._is_urgent.wait(_PAUSE_SECONDS):
            pass
        while True:
            with self._news:
                self._is_writing = False
                self._news.notify_all()
                self._news.wait_for(lambda: self._backlog)
            self._is_urgent.wait(_PAUSE_SECONDS)
            self._is_urgent.clear()
            with self._news:
                pieces, self._backlog, self._backlog_bytes = self._backlog, collections.deque(), 0
                dropped, self._dropped, self._is_writing = self._dropped, collections.Counter(), True
            self._write(pieces, dropped)

    def _is_output_empty(self) -> bool:
        with contextlib.suppress(OSError):
            return not any(self._output_dir.iterdir())
        return False

    def _write(self, pieces: collections.deque[_Piece], dropped: collections.Counter[Stream]) -> None:
        for stream, size in dropped.items():
            self._log_of(stream).lost_bytes += size + len(stream.unfinished_line)
            stream.unfinished_line = b""
        for piece in pieces:
            if lines := list(_lines_of(piece)):
                self._log_of(piece.stream).add(piece.time, lines)
        for log in self._logs.values():
            log.flush()
        newest = max((attempt for attempt, _ in self._logs), default=0)
        self._logs = {key: log for key, log in self._logs.items() if key[0] > newest - ATTEMPTS}

    def _log_of(self, stream: Stream) -> "_Log":
        if (key := (stream.attempt, stream.speaker)) not in self._logs:
            self._logs[key] = _Log(self._folder, LogFile(*key, self._pod, 0))
        return self._logs[key]

    def _remove_up_to(self, attempt: int, is_first_node: bool) -> None:
        def is_old(name: str) -> bool:
            return (found := _ATTEMPT.match(name)) is not None and int(found[1]) <= attempt

        with contextlib.suppress(OSError):  # the next attempt tries again
            for folder in [each for each in self._folder.iterdir() if is_old(each.name)]:
                shutil.rmtree(folder, ignore_errors=True)
        if self._uri is not None and is_first_node:  # no node has the files of a lost one
            with contextlib.suppress(OSError, Error):
                bucket = Bucket(self._uri).at(self._job_folder)
                bucket.delete(filter(is_old, bucket.list()))


def _lines_of(piece: _Piece) -> Iterator[bytes]:
    """Of a progress bar, only what a terminal would show last."""
    stream = piece.stream
    *lines, rest = (stream.unfinished_line + (piece.data or b"")).split(b"\n")
    rest = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
    if rest and (piece.data is None or len(rest) > _LINE_BYTES):
        lines, rest = [*lines, rest], b""
    stream.unfinished_line = rest
    return (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)


class _Log:
    """One speaker's files of one attempt."""

    def __init__(self, folder: Path, file: LogFile) -> None:
        self.lost_bytes = 0
        self._folder, self._file = folder, file
        self._size = 0
        self._waiting = bytearray()

    def add(self, seconds: float, lines: list[bytes]) -> None:
        moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
        stamp = f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z ".encode()
        self._waiting += stamp + (b"\n" + stamp).join(lines) + b"\n"
        if len(self._waiting) >= PART_BYTES:
            self.flush()

    def flush(self) -> None:
        data, self._waiting = bytes(self._waiting), bytearray()
        try:
            while data:
                data = data[self._write_some(data) :]
        except OSError:  # the checkpoints report a full volume
            self.lost_bytes += len(data)

    def _write_some(self, data: bytes) -> int:
        note = f"ddpjob: {self.lost_bytes} bytes of output are missing here: the volume was full or too slow\n"
        gap = data[: data.index(b" ") + 1] + note.encode() if self.lost_bytes else b""
        end = data.rfind(b"\n", 0, max(0, PART_BYTES - self._size - len(gap))) + 1
        if not end and self._size:
            self._file, self._size = self._file._replace(part=self._file.part + 1), 0
            if self._file.part >= PARTS:
                (self._folder / self._file._replace(part=self._file.part - PARTS).name).unlink(missing_ok=True)
            return 0
        end = end or data.index(b"\n") + 1
        path = self._folder / self._file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("ab") as file:
                file.write(gap + data[:end])
        except OSError:
            os.truncate(path, self._size)  # or the next line would continue half of one
            raise
        self._size, self.lost_bytes = self._size + len(gap) + end, 0
        return end
