"""Finds what the script has wrapped around a guarded loop, as in `enumerate(guard(loader))`.

After a resume the guard skips ahead, but such a wrapper starts again from zero. The guard can cope with `enumerate` and
`tqdm`. This module refuses any other wrapper, and tells the user to put it inside the guard.
"""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from ddpjob.errors import Error
from ddpjob.frontends.guard import census, frames

_COUNTERS = (enumerate, zip, itertools.islice, itertools.cycle)


class Readers(NamedTuple):
    """What lies between a guarded loop's iterator and its `for`. Ids, since a reference would keep the loop open."""

    iterator: int
    frames: frozenset[int]
    # The first that is no progress bar. It may read ahead, or have state of its own.
    stranger: str | None


def readers_of(iterator: object) -> Readers:
    """Call it during a fetch."""
    between = list(itertools.takewhile(frames.is_wrapper, frames.script_frames()))
    strangers = (each.f_code.co_name for each in between if not each.f_globals.get("__name__", "").startswith("tqdm"))
    return Readers(id(iterator), frozenset(map(id, between)), next(strangers, None))


def enumerate_around(iterator: object) -> Iterator[Any] | None:
    return next((each for each in gc.get_referrers(iterator) if type(each) is enumerate), None)


def refuse_wrappers(readers_by_site: dict[str, Readers]) -> None:
    """Only tqdm, or an `enumerate` that holds the iterator itself, can be moved on."""
    for site, readers in readers_by_site.items():
        if readers.stranger is not None:
            _refuse(readers.stranger, site)
    for wrapper in census.find_all(_COUNTERS.__contains__):
        for inner in gc.get_referents(wrapper):
            for held in inner if type(wrapper) is zip and type(inner) is tuple else [inner]:
                for site, readers in readers_by_site.items():
                    is_between = type(held) is types.GeneratorType and id(held.gi_frame) in readers.frames
                    if is_between or (id(held) == readers.iterator and type(wrapper) is not enumerate):
                        _refuse(type(wrapper).__name__, site)


def _refuse(name: str, site: str) -> NoReturn:
    raise Error(
        f"{name}(...) around the guarded loop in {site} would start from the beginning after a fault. "
        f"Put guard outermost: for ... in guard({name}(...))."
    )
