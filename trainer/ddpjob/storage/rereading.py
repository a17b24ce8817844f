"""Retries a read from the volume that has failed, and raises `Unreadable` if it keeps failing.

An I/O error does not show that a file is damaged. Taking it for damage would send a run back to an older checkpoint.
Nor is a checkpoint damaged that a running job replaces during the read, so `until_not_replaced` starts that read again.
"""

import contextlib
import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ddpjob.errors import Error
from ddpjob.storage import pulse

Value = TypeVar("Value")

_PAUSES = (0.1, 0.4, 1.5, 3.0, 5.0)
_MOST_STARTS = 10
# With these the volume has answered: no such file is there.
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Unreadable(Error):
    """What is on the volume may well be whole."""


class Replaced(Exception):
    """A running job has put a newer checkpoint in place of the one that was being read."""


def is_missing(error: OSError) -> bool:
    return error.errno in _MISSING


def reread(path: Path, read: Callable[[], Value]) -> Value:
    """Raises Unreadable, or the OSError for a file that is missing. `read` must open the file anew, for ESTALE."""
    pauses = iter(_PAUSES)
    while True:
        try:
            with pulse.reading():
                return read()
        except OSError as error:
            if is_missing(error):
                raise
            if isinstance(error, PermissionError):
                raise Unreadable(f"{path} cannot be read: {error.strerror}. Let the job's user read it.") from None
            if (pause := next(pauses, None)) is None:
                raise Unreadable(
                    f"{path} cannot be read: {error.strerror}, also after {sum(_PAUSES):.0f} s of trying. "
                    "It was left as it is. Check the volume, and then try again."
                ) from None
        pulse.beat()
        time.sleep(pause)


def until_not_replaced(place: Path | str, read: Callable[[], Value]) -> Value:
    """Starts again while `read` raises Replaced, up to a limit."""
    for _ in range(_MOST_STARTS):
        with contextlib.suppress(Replaced):
            return read()
    raise Error(
        f"a running job replaced the checkpoint in {place} {_MOST_STARTS} times, each time before it was read. "
        "Let the job save less often, or suspend it."
    )
