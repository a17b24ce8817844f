"""Lets a failing worker send its exception to its agent before it exits.

Without this the first cause of a fault would be hard to name: an exit code says little, and the other ranks fail too,
with errors about a broken connection.
"""

import contextlib
import os
import sys
import time
import traceback
from types import TracebackType
from typing import NoReturn

from ddpjob import errors
from ddpjob.wire.channel import SOCKET_VARIABLE, Channel
from ddpjob.wire.messages import Done, Failing, KeepQuiet
from ddpjob.wire.protocol import MAX_MESSAGE_CHARACTERS


class LastWords:
    def __init__(self) -> None:
        # Read now, since the script may change its environment, or fork and fail in the child.
        self._pid = os.getpid()
        self._agent = os.environ.get(SOCKET_VARIABLE)
        self._rank = int(os.environ.get("RANK", 0))

    def of_exception(self, error: BaseException) -> bool:
        """False if the agent asks to print no traceback."""
        if isinstance(error, errors.Error):
            return self.of_exit(1, errors.describe(error), str(error), fatal=True)
        if type(error).__name__ == "BdbQuit":  # a restart would only stop there again
            return self.of_exit(1, "".join(traceback.format_exception(error)), "the debugger was quit", fatal=True)
        return self.of_exit(1, "".join(traceback.format_exception(error)), errors.headline_of(error))

    def of_exit(self, code: int, message: str = "", headline: str | None = None, fatal: bool = False) -> bool:
        if self._agent is None or os.getpid() != self._pid:
            return True
        report = Failing(
            self._rank, code, time.time(), message[-MAX_MESSAGE_CHARACTERS:], headline and headline[:1000], fatal
        )
        with contextlib.suppress(OSError, EOFError), contextlib.closing(Channel.connect(self._agent)) as channel:
            # We wait, so that the agent hears of this before it hears of our exit.
            return not isinstance(channel.ask(report, Done)[0], KeepQuiet)
        return True

    def fail_at_exit(self, error: errors.Error) -> NoReturn:
        """An exception in an `atexit` handler would leave the exit code at 0."""
        self.of_exception(error)
        sys.stdout.flush()
        print(errors.describe(error), end="", file=sys.stderr, flush=True)
        os._exit(1)

    def speak_when_uncaught(self) -> None:
        """Also shows our own Error without our frames."""
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self.of_exception(error)
            if isinstance(error, errors.Error):
                sys.stderr.write(errors.describe(error))
            else:
                previous(kind, error, trace)

        sys.excepthook = hook
