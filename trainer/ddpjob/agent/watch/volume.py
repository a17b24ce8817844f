"""Notices when the job's volume stops answering, as it does when an NFS server is down.

A thread makes a small request again and again. It may block for as long as the volume does, and the agent sees that.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddpjob.agent.output import say
from ddpjob.agent.setup import workplace
from ddpjob.errors import Error
from ddpjob.storage import pulse

_PAUSE_SECONDS = 1.0
_FIRST_CHECK_SECONDS = 1.0


class VolumeWatch:
    def __init__(self, output_dir: Path, on_checked: Callable[[], None]) -> None:
        """First makes `output_dir`, and checks that it can be written."""
        # A script may choose another one.
        self.folder = output_dir
        self.setup_problem: str | None = None
        self._checked = threading.Event()
        self._asked_at: float | None = time.monotonic()
        threading.Thread(target=self._serve, args=(on_checked,), name="ddpjob-volume", daemon=True).start()
        self._checked.wait(_FIRST_CHECK_SECONDS)

    @property
    def is_ready(self) -> bool:
        return self._checked.is_set() and self.setup_problem is None

    @property
    def is_silent(self) -> bool:
        asked_at = self._asked_at
        return asked_at is not None and time.monotonic() > asked_at + pulse.SILENCE_SECONDS

    def _serve(self, on_checked: Callable[[], None]) -> None:
        try:
            workplace.make_output_folder(self.folder)
        except Error as error:
            self.setup_problem = str(error)
            say(self.setup_problem)
        self._checked.set()
        on_checked()
        while True:
            self._asked_at = None
            time.sleep(_PAUSE_SECONDS)
            self._asked_at = time.monotonic()
            with contextlib.suppress(OSError):  # an error is an answer, and commits report it
                os.close(os.open(self.folder, os.O_RDONLY))
                os.statvfs(self.folder)  # which an NFS client never answers from its cache
