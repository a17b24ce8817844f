"""A command on a real terminal of its own, which a test reads and types into."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import threading

from support.waiting import wait_for


class Terminal:
    def __init__(self, command, folder, environment=os.environ):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            cwd=folder,
            env={**environment, "TERM": "xterm"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)
        self._printed, self._seen = b"", 0
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def shown(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self._printed.decode(errors="replace"))

    def shows(self, text):
        """Waits for it, after what the last call has found."""
        wait_for(lambda: text in self.shown[self._seen :], lambda: f"{text!r} in\n{self.shown}")
        self._seen = self.shown.index(text, self._seen) + len(text)

    def type(self, text):
        os.write(self._ours, text.encode())

    def ends(self):
        """Returns the exit code."""
        wait_for(lambda: not self._reader.is_alive(), lambda: f"the end of\n{self.shown}", 120)
        return self.process.wait()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def _read(self):
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while data := os.read(self._ours, 65536):
                self._printed += data
