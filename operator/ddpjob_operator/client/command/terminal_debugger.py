"""Under `ddpjob run`: opens pdb on the terminal whenever a rank stops at a breakpoint."""

import contextlib
import os
import select
import threading
from pathlib import Path

from ddpjob_operator.client.command import conversing
from ddpjob_operator.client.command.plain_view import PlainView
from ddpjob_operator.client.in_folder import FolderClient
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.status import JobStatus

_LOOK_SECONDS = 0.2


class TerminalDebugger:
    """On a thread, since the job's own loop must go on answering its agents."""

    def __init__(self, output: Path, view: PlainView) -> None:
        self._client, self._name = FolderClient(output), output.name
        self._view = view
        self._thread: threading.Thread | None = None
        self._status = JobStatus()

    def follow(self, status: JobStatus) -> None:
        self._status = status
        is_free = self._thread is None or not self._thread.is_alive()
        if status.breakpoints and status.phase == "Running" and is_free and conversing.has_keyboard():
            self._thread = threading.Thread(target=self._attach, name="ddpjob-debugger", daemon=True)
            self._thread.start()

    def _attach(self) -> None:
        # The rank may have gone on meanwhile, or be in another's hands.
        with contextlib.suppress(Error, OSError), self._client.debug(self._name) as debugger, self._view.paused():
            conversing.converse(debugger, self._read_line)

    def _read_line(self, prompt: str) -> str:
        """Not `input`, which could not be ended when the attempt ends."""
        print(prompt, end="", flush=True)
        while not select.select([0], [], [], _LOOK_SECONDS)[0]:
            if self._status.current_attempt is None:
                raise EOFError
        if not (line := os.read(0, 2**16)):  # a terminal gives one line at a time
            raise EOFError
        return line.decode(errors="replace").rstrip("\n")
