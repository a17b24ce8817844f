"""Makes a folder misbehave in every Python that a test starts, for as long as the file $TEST_VOLUME_FAULT says so."""

import contextlib
import errno
import os
import sys
import time

_SWITCH = os.environ["TEST_VOLUME_FAULT"]
_CALLS = {"open", "os.mkdir", "os.rename", "os.remove", "os.listdir", "os.scandir"}


def _fault_at(path):
    with contextlib.suppress(OSError):
        fault, _, prefix = os.readlink(_SWITCH).partition(" ")  # noqa: PTH115
        return fault if path.startswith(prefix) else None
    return None


def _hear(event, arguments):
    if event in _CALLS and isinstance(arguments[0], str | os.PathLike):
        while (fault := _fault_at(str(arguments[0]))) == "blocks":
            time.sleep(0.02)
        if fault == "full" and event == "os.mkdir":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


sys.addaudithook(_hear)
with contextlib.suppress(ImportError):
    from ddpjob.storage import pulse

    pulse.SILENCE_SECONDS = 1.5
