"""Reads and sets the variables of the script that calls the guard, through its stack frames, as a debugger does."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from ddpjob.frontends.rewind import flow

_OURS = str(Path(__file__).parent)


def script_frames() -> Iterator[FrameType]:
    """Of the callers, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def is_wrapper(frame: FrameType) -> bool:
    """It hands items on, from an iterator to a loop."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def loop_frame() -> FrameType | None:
    """During a fetch, the frame that has the `for`."""
    return next((frame for frame in script_frames() if not is_wrapper(frame)), None)


def is_breaking() -> bool:
    """While a loop's iterator is freed: whether a `break` or a `return` does that, and not an exception."""
    frame = loop_frame()
    return frame is not None and flow.is_leaving_loop(frame)


def script_variables() -> dict[str, Any]:
    """What the callers can name, with the attributes of a `self`."""
    found: dict[str, Any] = {}
    for frame in script_frames():
        own = {f"self.{name}": each for name, each in getattr(frame.f_locals.get("self"), "__dict__", {}).items()}
        found = {**frame.f_globals, **frame.f_locals, **own, **found}
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            break
    return found


def assign(frame: FrameType, name: str, value: Any) -> None:
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # `f_locals` is a copy there. Debuggers write it back in this way
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
