"""Lets an agent get a worker's Python stack at any time, even before the worker has sent its first message.

faulthandler would be the obvious tool, but it reads frames without the GIL, which crashes a process that is running
Python about once in 10,000 times. So a thread in the worker answers, holding the GIL. The agent signals faulthandler
only if that thread stays silent: C code is then holding the GIL, so the frames cannot change.
"""

import _thread
import contextlib
import faulthandler
import fcntl
import functools
import gc
import os
import re
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ddpjob.linux.memory import memory_file

# Unlike SIGUSR1, no script uses it.
SIGNAL = signal.SIGRTMIN + 9 if sys.platform == "linux" else 0

# The agent finds the stack's file among the worker's open files, by this name.
_NAME = "ddpjob-stack-of-{pid}-bell-{bell}"
_MAX_FRAMES = 100


class Offer(NamedTuple):
    """Open files. A byte in the second asks for the stack in the first."""

    stack_file: int
    bell: int


@functools.cache
def offer(pid: int) -> None:
    """In the worker `pid`. By default the signal would kill it, so that changes before the agent can find the file."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(SIGNAL, signal.SIG_IGN)
    rings, bell = os.pipe()
    file = memory_file(_NAME.format(pid=pid, bell=bell))
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # the agent empties it
    faulthandler.register(SIGNAL, file, all_threads=False)
    _thread.start_new_thread(_answer, (rings, file))  # which `threading` does not list, so no script waits for it


def open_offer(pid: int) -> Offer | None:
    """In the agent. None for a process that has made none, and so must not get the signal."""
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                if found := re.search(_NAME.format(pid=pid, bell=r"(\d+)"), str(link.readlink())):
                    undo.callback(os.close, bell := os.open(link.with_name(found[1]), os.O_WRONLY | os.O_NONBLOCK))
                    opened = Offer(os.open(link, os.O_RDWR), bell)
                    undo.pop_all()
                    return opened
    return None


def innermost_frames() -> dict[int, FrameType]:
    """Of all other threads. In Python 3.11, a collection inside this call can deadlock."""
    collects = gc.isenabled()
    gc.disable()
    frames = sys._current_frames()
    if collects:
        gc.enable()
    del frames[threading.get_ident()]  # a frame that holds itself would hold all the others
    return frames


def _answer(rings: int, file: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must wake the script's own threads
    with contextlib.suppress(OSError):
        while os.read(rings, 64):
            os.write(file, _main_stack().encode(errors="backslashreplace"))


def _main_stack() -> str:
    """As faulthandler writes it."""
    innermost = innermost_frames().get(threading.main_thread().ident or 0)
    frames = [*traceback.walk_stack(innermost)][:_MAX_FRAMES] if innermost else []
    return "".join(
        f'  File "{each.f_code.co_filename}", line {line} in {each.f_code.co_name}\n' for each, line in frames
    )
