"""Writes the latest text of a file, such as status.json, from a background thread.

A volume that blocks then holds up neither the job's decisions nor Ctrl-C.
"""

import threading
from pathlib import Path

from ddpjob.files import leave_file


class LatestFile:
    def __init__(self, path: Path, mode: int = 0o666) -> None:
        self._path, self._mode = path, mode
        self._unwritten: str | None = None
        self._lock = threading.Lock()
        self._is_current = threading.Event()
        self._is_current.set()

    def write(self, text: str, wait_seconds: float = 0.0) -> None:
        with self._lock:
            self._unwritten = text
            if not self._is_current.is_set():  # that thread takes this text next
                return
            self._is_current.clear()
        threading.Thread(target=self._catch_up, name="ddpjob-status", daemon=True).start()
        self.wait(wait_seconds)

    def wait(self, seconds: float) -> None:
        self._is_current.wait(seconds)

    def _catch_up(self) -> None:
        while True:
            with self._lock:
                text, self._unwritten = self._unwritten, None
                if text is None:
                    self._is_current.set()
                    return
            leave_file(self._path, f"{text}\n", self._mode)
