"""Defines `ddpjob.Error`, the exception for a user's mistakes, and prints it without ddpjob's own stack frames."""

import numbers
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent


class Error(Exception):
    """A mistake in a script, its settings or its files. The message says what is wrong and how to fix it.

    A restart cannot cure such a mistake. So if the script does not catch this exception, the job fails at once,
    where another crash would restart it.
    """

    __module__ = "ddpjob"


def whole(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise Error(f"{name} is {value!r}. Give a whole number, {minimum} or more.")
    return int(value)


def describe(error: Error) -> str:
    """The user's own frames and the message. Our frames would only hide the line to fix."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame.filename)]
    return "".join(traceback.format_list(frames)) + f"ddpjob.Error: {error}\n"


def headline_of(error: BaseException) -> str:
    """Its name and the first line of its text. A SyntaxError's indented source comes before that."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return next((line for line in lines if not line.startswith(" ")), type(error).__name__)


def _is_ours(filename: str) -> bool:
    path = Path(filename)
    return "runpy" in path.name or (path.is_relative_to(_PACKAGE) and path.parent.name != "examples")
