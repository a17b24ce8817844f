"""Keeps a script that has just finished a collective from being aborted as it ends.

A gloo thread lets go of a collective's tensors only after it has woken the script, and needs the GIL for that. If
the interpreter is ending by then, the process dies of SIGABRT, and a finished job would be started again.
"""

import contextlib
import re
import time
from pathlib import Path

_MOST_SECONDS = 5.0


def wait_for_threads() -> None:
    """For `atexit`. Reading a file frees the GIL, so a thread that waits for it shows as running."""
    deadline = time.monotonic() + _MOST_SECONDS
    while _is_one_running() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_one_running() -> bool:
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if re.search(rb"\(pt_gloo_runloop\) [RD]", status.read_bytes()):
                return True
    return False
