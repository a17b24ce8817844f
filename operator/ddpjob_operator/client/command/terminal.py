"""Prints the command's own messages, strips control codes from a job's text, and formats durations."""

import contextlib
import os
import re

from ddpjob_operator.errors import Error

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not get in the way of a save
        os.write(2, f"ddpjob: {inert(message)}\n".encode(errors="replace"))


def say_error(error: Error) -> None:
    for line in str(error).splitlines():
        say(f"error: {line}")


def inert(text: str) -> str:
    """A job's text, without what would steer the terminal."""
    return _CONTROL.sub("", text)


def duration(seconds: float) -> str:
    """In its two largest units, as kubectl writes an age."""
    if seconds < 10:
        return f"{max(seconds, 0):.1f}s"
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (whole, "s")]
    first = next(index for index, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)
