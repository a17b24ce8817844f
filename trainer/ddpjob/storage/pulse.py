"""Tells a volume that is slow from one that has stopped answering.

A long read or write calls `beat` after each piece. If the beats stop for `SILENCE_SECONDS`, the volume counts as
silent, and the agent tells the operator.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

# A volume that leaves one call unanswered for this long counts as silent.
SILENCE_SECONDS = 10.0

_thread = threading.local()


def beat() -> None:
    if (listener := getattr(_thread, "listener", None)) is not None:
        listener()


@contextlib.contextmanager
def heard_by(listener: Callable[[], None]) -> Iterator[None]:
    """For this thread's beats. The first comes at once."""
    _thread.listener = listener
    try:
        beat()
        yield
    finally:
        _thread.listener = None


@contextlib.contextmanager
def reads_heard_by(listener: Callable[[bool], None]) -> Iterator[None]:
    """For a thread that does other things between its reads. It is told True for a beat, and False after a read."""
    _thread.reader = listener
    try:
        yield
    finally:
        _thread.reader = None


@contextlib.contextmanager
def reading() -> Iterator[None]:
    if (listener := getattr(_thread, "reader", None)) is None:
        yield
        return
    try:
        with heard_by(lambda: listener(True)):
            yield
    finally:
        listener(False)
