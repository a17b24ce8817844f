"""Lets the agent ask for a worker's stack before the worker has joined it, as while the script loads its data."""

import contextlib
import faulthandler
import fcntl
import os
import signal
from pathlib import Path

from ddpjob.linux.memory import memory_file

# Unlike SIGUSR1, no script uses them. The first dumps the main thread, and the second all threads.
DUMP_SIGNALS = (signal.SIGRTMIN + 7, signal.SIGRTMIN + 8)

_NAME = "ddpjob-early-stack"


def offer() -> None:
    """In the worker. By default the signal would kill it, so that changes before the agent can find the file."""
    signal.signal(DUMP_SIGNALS[0], signal.SIG_IGN)
    file = memory_file(_NAME)
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # the agent empties it
    faulthandler.register(DUMP_SIGNALS[0], file, all_threads=False)


def open_of(pid: int) -> int | None:
    """In the agent. None for a process that has made no offer, and must not get the signal."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if _NAME in str(link.readlink()):
                    return os.open(link, os.O_RDWR)
    return None
