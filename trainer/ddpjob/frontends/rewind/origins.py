"""Tells the script's own code from that of libraries, and finds the globals and closure variables that it reads.

The searches for unsaved state use this to decide which objects to look into.
"""

import contextlib
import dis
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib") + "/", "/site-packages/", "/dist-packages/")


def is_own_module(name: str) -> bool:
    if name in ("__main__", "__mp_main__") or name.startswith("ddpjob.examples."):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return file is not None and not name.startswith("ddpjob.") and not any(each in file for each in _INSTALLED)


def is_own(kind: type) -> bool:
    return kind.__name__ in ("Namespace", "SimpleNamespace") or _is_own_name(kind.__module__)


_is_own_name = functools.cache(is_own_module)


def attributes_of(item: object) -> dict[str, Any]:
    try:  # past `__getattr__`, which a dataset may answer with anything
        found = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):  # the latter if a metaclass has copied another class's `__dict__`
        return {}
    return found if isinstance(found, dict) else {}


def names_in(code: types.CodeType) -> set[str]:
    """The globals, attributes and outer variables that it names, also in the functions inside it."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def functions_of(item: Any) -> Iterator[types.FunctionType]:
    """A function of the script's, or the methods of one of its classes that may run after it is built."""
    if type(item) is types.FunctionType:
        if _is_own_name(item.__module__ or ""):
            yield item
    elif issubclass(type(item), type):
        for base in [each for each in item.__mro__ if is_own(each)]:
            for name, each in list(vars(base).items()):
                if name != "__init__" and type(each) is types.FunctionType:
                    yield from functions_of(each)


def read_by(item: Any) -> dict[str, Any]:
    """The globals and outer variables of a function or of a class's methods."""
    found: dict[str, Any] = {}
    for function in functions_of(item):
        names = sorted(names_in(function.__code__) & function.__globals__.keys())
        found |= {name: function.__globals__[name] for name in names}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
    return found


def defaults_of(kind: type) -> dict[str, Any]:
    """The attributes of the script's own class, without its methods and properties."""
    return {
        name: each
        for base in filter(is_own, reversed(kind.__mro__))
        for name, each in list(vars(base).items())
        if not name.startswith("__") and not hasattr(type(each), "__get__")
    }


@functools.cache
def statistics_of(kind: type) -> frozenset[str]:
    """The attributes that a dataset only adds to as it fetches, as in `self.loads += 1`. No sample depends on them."""
    added_to: set[str] = set()
    read: set[str] = set()
    for function in functions_of(kind):
        for before, each in itertools.pairwise(dis.get_instructions(function)):
            if isinstance(each.argval, types.CodeType):
                read |= names_in(each.argval)
            elif each.opname == "LOAD_ATTR":
                is_added_to = before.opname in ("COPY", "DUP_TOP") and function.__name__.startswith("__getitem")
                (added_to if is_added_to else read).add(each.argval)
    properties = [each.fget for base in kind.__mro__ for each in vars(base).values() if type(each) is property]
    return frozenset(added_to.difference(read, *(names_in(f.__code__) for p in properties for f in functions_of(p))))
