"""Connects this terminal to the pdb of a rank that waits at a breakpoint, for `ddpjob debug` and `ddpjob run`."""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Callable

from ddpjob_operator.client.access import JobAccess
from ddpjob_operator.client.command.terminal import inert, say
from ddpjob_operator.client.inside.debugger import Debugger
from ddpjob_operator.errors import Error

# After `continue`, how long `ddpjob debug` looks for the next stop.
_NEXT_STOP_SECONDS = 3.0


def converse(debugger: Debugger, read_line: Callable[[str], str]) -> bool:
    """True if the rank has gone on, and False if the input has ended."""
    print(inert(debugger.greeting), end="", flush=True)
    while debugger.prompt is not None:
        try:
            line = read_line(inert(debugger.prompt))
        except EOFError:
            print()
            return False
        print(inert(debugger.run(line)), end="", flush=True)
    return True


def follow_breakpoints(client: JobAccess, name: str, rank: int | None) -> None:
    """From one stop to the next, for as long as they come soon after each other."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its editing keys
    debugger: Debugger | None = client.debug(name, rank)
    while debugger is not None:
        with debugger:
            if not converse(debugger, input):
                say(f"rank {debugger.rank} still waits. To let it go on, attach again and enter `continue`")
                return
        debugger, deadline = None, time.monotonic() + _NEXT_STOP_SECONDS
        while debugger is None and time.monotonic() < deadline:
            time.sleep(0.2)
            with contextlib.suppress(Error):
                debugger = client.debug(name, rank)


def has_keyboard() -> bool:
    """A process in the background would be stopped for reading its terminal."""
    try:
        return sys.stdin is not None and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError):
        return False
