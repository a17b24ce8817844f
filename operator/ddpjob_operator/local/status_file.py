"""Keeps status.json up to date from a thread, so that a volume that blocks holds up no decision and no Ctrl-C."""

import threading
from pathlib import Path

from ddpjob.files import leave_status

# Whoever has read of an event usually finds it in the file too.
_USUAL_SECONDS = 0.2


class StatusFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unwritten: str | None = None
        self._lock = threading.Lock()
        self._is_current = threading.Event()
        self._is_current.set()

    def write(self, text: str) -> None:
        with self._lock:
            self._unwritten = text
            if not self._is_current.is_set():  # that thread takes this text next
                return
            self._is_current.clear()
        threading.Thread(target=self._catch_up, name="ddpjob-status", daemon=True).start()
        self.wait(_USUAL_SECONDS)

    def wait(self, seconds: float) -> None:
        self._is_current.wait(seconds)

    def _catch_up(self) -> None:
        while True:
            with self._lock:
                text, self._unwritten = self._unwritten, None
                if text is None:
                    self._is_current.set()
                    return
            leave_status(self._folder, text)
