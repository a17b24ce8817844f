"""Inspects the stack frames of the script that has called `Run`.

That tells the loop which line is asking for a batch, and whether a `break` or an exception has ended it. It also lets a
resume advance an `enumerate` around the loader.
"""

import ctypes
import gc
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ddpjob.frontends.rewind import flow, origins


def script_frames() -> Iterator[FrameType]:
    """From the innermost outwards. The first one counts even if the script is an installed package."""
    is_first = True
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        if origins.is_own_module(module) or (is_first and not module.startswith(("ddpjob.", "tqdm", "contextlib"))):
            is_first = False
            yield frame


def current_line() -> str:
    """Its text, which stays when the script is edited elsewhere."""
    frame = next(script_frames(), None)
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() if frame else ""


def is_breaking() -> bool:
    """While a loop's generator is closed: whether a `break` or a `return` does that, and not an exception."""
    loops = (frame for frame in script_frames() if not frame.f_code.co_flags & inspect.CO_GENERATOR)
    return (frame := next(loops, None)) is not None and flow.is_leaving_loop(frame)


def advance_enumerate(count: int) -> None:
    """Makes an `enumerate` that is asking for a batch, also through tqdm, count on as if `count` had come before."""
    between = set()
    for frame in _frames():
        if not str(frame.f_globals.get("__name__")).startswith(("ddpjob.frontends", "tqdm")):
            break
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            between.add(id(frame))
    for counter in [each for each in gc.get_objects() if type(each) is enumerate]:
        inner, *rest = list[Any](counter.__reduce__()[1])
        if type(inner) is types.GeneratorType and id(inner.gi_frame) in between:
            # It has no setter, and it numbers an item only after it has got it. The index is its first field.
            index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
            if [index.value] == rest:
                index.value += count


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
