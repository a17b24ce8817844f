"""Looks at what the script has wrapped around a guarded loop. After a resume, such a wrapper starts from zero."""

import gc
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from ddpjob.errors import Error
from ddpjob.frontends.guard import census

_COUNTERS = (enumerate, zip, itertools.islice)


def enumerate_around(iterator: object) -> Iterator[Any] | None:
    return next((each for each in gc.get_referrers(iterator) if type(each) is enumerate), None)


def refuse_other_counters(iterator: object, site: str) -> None:
    """Call it during a fetch. Only an `enumerate` that holds the iterator itself can be moved on."""
    frame: types.FrameType | None = sys._getframe()
    running = set()
    while frame is not None:
        running.add(id(frame))
        frame = frame.f_back
    for wrapper in census.find_all(_COUNTERS.__contains__):
        for inner in gc.get_referents(wrapper):
            for held in inner if type(wrapper) is zip and type(inner) is tuple else [inner]:
                is_between = type(held) is types.GeneratorType and id(held.gi_frame) in running
                if is_between or (held is iterator and type(wrapper) is not enumerate):
                    name = type(wrapper).__name__
                    raise Error(
                        f"{name}(...) around the guarded loop in {site} would start from the beginning after a fault. "
                        f"Put guard outermost: for ... in guard({name}(...))."
                    )
