"""Finds the random generators and epoch counters inside a loader, its samplers and its dataset, to save and restore."""

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ddpjob.state import randomness

_DEPTH = 5
# A longer list is data.
_MOST_ITEMS = 32
# Accelerate's loaders count their passes, and so do many samplers.
_COUNTERS = ("epoch", "_epoch", "iteration")
_NO_PARTS = (type, types.ModuleType, types.FunctionType, str, int, float, types.NoneType)


def generators_in(root: object) -> dict[str, Any]:
    return _generators(_parts(root, "", set()))


def read(root: object) -> dict[str, Any]:
    parts = list(_parts(root, "", set()))
    counters = {f"{path}.{name}": vars(part)[name] for path, part, name in _counters(parts)}
    return {"generators": randomness.read(_generators(parts)), "counters": counters}


def write(root: object, state: Mapping[str, Any], with_generators: bool) -> None:
    if with_generators:
        randomness.write(state["generators"], generators_in(root))
    for path, part, name in _counters(_parts(root, "", set())):
        vars(part)[name] = state["counters"].get(f"{path}.{name}", vars(part)[name])


def _generators(parts: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {path: part for path, part in parts if randomness.is_generator(part)}


def _counters(parts: Iterable[tuple[str, Any]]) -> list[tuple[str, object, str]]:
    found = ((path, part, _attributes(part)) for path, part in parts)
    return [(path, part, name) for path, part, held in found for name in _COUNTERS if type(held.get(name)) is int]


def _attributes(item: object) -> Mapping[str, Any]:
    try:  # past `__getattr__`, which a dataset may answer with anything
        return dict(object.__getattribute__(item, "__dict__"))
    except AttributeError:
        return {}


def _parts(item: object, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(item) in seen or isinstance(item, _NO_PARTS):
        return
    seen.add(id(item))
    yield path, item
    if path.count(".") == _DEPTH:
        return
    inner = enumerate(item) if type(item) in (list, tuple) and len(item) <= _MOST_ITEMS else _attributes(item).items()  # type: ignore[arg-type]
    for name, part in inner:
        if name != "_iterator":  # it holds the same parts, and only once the loader has been read
            yield from _parts(part, f"{path}.{name}", seen)
