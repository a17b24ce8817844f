"""Finds all live objects of a given type, wherever the script keeps them, by asking the garbage collector.

That is how the guard learns of the DataLoaders, DDP wrappers and schedulers that the script did not pass to it.
"""

import gc
from collections.abc import Callable
from typing import Any

from ddpjob.frontends.guard import frames


def find_all(is_wanted: Callable[[type], bool]) -> list[Any]:
    """It asks about types alone, since `isinstance` would run the code of proxies and lazy modules."""
    everything = gc.get_objects()
    everything += frames.script_variables().values()  # after `gc.freeze`, these are all that we can see
    kinds = {id(kind) for kind in {id(kind): kind for kind in map(type, everything)}.values() if is_wanted(kind)}
    return list({id(each): each for each in everything if id(type(each)) in kinds}.values())
