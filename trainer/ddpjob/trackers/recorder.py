"""Writes the values that rank 0 reports to `metrics.jsonl`, on a background thread.

The thread runs in the agent, or in the worker itself if there is no agent. Rank 0 sends it the lines through a pipe. A
write to a pipe costs a step next to nothing, and the agent can still read the line after the worker has been killed.
"""

import contextlib
import fcntl
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddpjob.trackers.followers import Followers
from ddpjob.trackers.metrics_file import NAME, MetricsFile, step_of
from ddpjob.wire.messages import Recording

# A line is on the volume within this time. A snapshot carries the younger ones along.
UNWRITTEN_SECONDS = 2.0
_READ_SECONDS = 0.25
_SYNC_SECONDS = 1.0
_PIPE_BYTES = 2**20
_MAX_BACKLOG_BYTES = 64 * 2**20


class Recorder:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._followers = Followers(warn)
        self._recording: Recording | None = None
        self._is_open = self._has_warned = False
        self._file: MetricsFile | None = None
        self._pipe: int | None = None
        self._backlog = b""
        self._left_over: list[bytes] = []
        self._sync_at: float | None = None
        threading.Thread(target=self._serve, name="ddpjob-recorder", daemon=True).start()

    def begin(self, recording: Recording) -> int:
        """Returns the end of the pipe that takes the lines. Writing to it never blocks."""
        outlet, inlet = os.pipe()
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        for end in (outlet, inlet):
            os.set_blocking(end, False)
        self._tasks.put(lambda: self._switch(recording, outlet))
        return inlet

    def flush(self, then: Callable[[], object] = lambda: None) -> None:
        self._tasks.put(then)

    def end(self, wait_seconds: float = 0) -> None:
        """Lets the trackers finish."""
        ended = threading.Event()
        for task in (lambda: self._switch(None, None), self._followers.finish, ended.set):
            self._tasks.put(task)
        ended.wait(wait_seconds)

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=None if self._recording is None else _READ_SECONDS)
            except queue.Empty:
                task = None
            self._write()
            if task is not None:
                task()

    def _switch(self, recording: Recording | None, pipe: int | None) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
        # What the volume has refused so far is in no snapshot.
        carries_on = recording and self._recording and recording.folder == self._recording.folder
        last_step = recording.step if recording and carries_on else -1
        self._left_over = [
            line for line in self._left_over + self._backlog.splitlines(True) if step_of(line) <= last_step
        ]
        self._recording, self._pipe, self._is_open, self._backlog = recording, pipe, False, b""
        self._write()

    def _write(self) -> None:
        if self._recording is None or self._pipe is None:
            return
        with contextlib.suppress(BlockingIOError):
            while len(self._backlog) < _MAX_BACKLOG_BYTES and (data := os.read(self._pipe, _PIPE_BYTES)):
                self._backlog += data
        try:
            file = self._file if self._is_open and self._file else self._open(self._recording)
            if end := self._backlog.rfind(b"\n") + 1:
                file.append(self._backlog[:end].splitlines(keepends=True))
                self._backlog, self._sync_at = self._backlog[end:], self._sync_at or time.monotonic() + _SYNC_SECONDS
            if self._sync_at is not None and time.monotonic() > self._sync_at:
                self._sync_at = None
                file.sync()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"cannot write {NAME} in {self._recording.folder}: {error.strerror}. Training goes on.")

    def _open(self, recording: Recording) -> MetricsFile:
        folder = Path(recording.folder)
        if self._file is not None and self._file.is_in(folder):
            self._file.roll_back(recording.step)
        else:
            self._followers.finish()
            if self._file is not None:
                self._file.close()
                self._file = None
            self._file = MetricsFile(folder, recording.step)
        self._file.append(self._left_over)
        self._left_over = []
        last_step = self._file.last_step
        self._file.append(line for line in recording.carried.encode().splitlines(True) if step_of(line) > last_step)
        self._is_open = True
        self._followers.start(recording.trackers, folder, recording.step, recording.python, recording.environment)
        return self._file
