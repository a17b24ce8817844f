"""Linux process control, with which a node makes sure that no process of an ended attempt is left.

A process can adopt its orphaned descendants, ask about their state, signal them, and kill all of them.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from ddpjob.wire.protocol import python_program

_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_WALKS = 3
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl


def python_command(module: str) -> list[str]:
    return [sys.executable, "-u", "-c", python_program(module)]


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def set_name(name: str) -> None:
    """Forks share one command line, so this is what tells them apart in `ps -o comm` and `top`."""
    _prctl(_SET_NAME, name.encode(), 0, 0, 0)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_main_thread(pid: int, number: int) -> None:
    """Any thread may take a process's signal, while the main one runs on."""
    if not hasattr(_libc, "tgkill") or _libc.tgkill(pid, pid, int(number)) != 0:
        send_signal(pid, number)


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def is_alive(pid: int) -> bool:
    return _stat(pid)[0] not in ("", "Z", "X")


def is_stopped(pid: int) -> bool:
    return _stat(pid)[0] == "T"


def is_descendant(pid: int) -> bool:
    """Of this process. One in another PID namespace has the id 0 here, and is none."""
    for _ in range(_WALKS):  # an ancestor may end during a walk, and its children then have another parent
        ancestor = pid
        while ancestor > 0:
            if (ancestor := _stat(ancestor)[1]) == os.getpid():
                return True
    return False


def reap() -> Iterator[tuple[int, int]]:
    """The id and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_descendants(spare: Collection[int] = (), spare_groups: Collection[int] = ()) -> bool:
    """Kills all below this process but the spared and theirs, in whatever session. False if none was left."""
    children = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdecimal():
            _, parent, group = _stat(pid := int(entry.name))
            if group not in spare_groups and pid not in spare_groups:  # a new leader may not have its group yet
                children[parent].append(pid)
    found = [os.getpid()]
    for parent in found:
        found += [child for child in children[parent] if child not in spare]
    for pid in found[1:]:
        send_signal(pid, signal.SIGKILL)
    return len(found) > 1


def end_descendants(seconds: float) -> bool:
    """False if some cannot be killed, as when they are stuck in a driver or a network file system."""
    deadline = time.monotonic() + seconds
    while kill_descendants():
        if time.monotonic() > deadline:
            return False
        list(reap())
        time.sleep(0.005)
    return True


def _stat(pid: int) -> tuple[str, int, int]:
    """A process's state, parent and group."""
    try:
        state, parent, group = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split(maxsplit=3)[:3]
    except (OSError, ValueError):
        return "", -1, -1
    return state.decode(), int(parent), int(group)
