"""Finds the random generators that a script has made itself, and saves their state for each rank.

The global generators of torch, NumPy and `random` need no saving under `ddpjob.init`, which seeds them in every step.
"""

import dis
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, Sampler

from ddpjob.frontends.loop.script_frames import script_frames
from ddpjob.frontends.rewind import origins
from ddpjob.state import randomness

_DEPTH = 3
_MOST_ITEMS = 64

_States = dict[str, str]


class Generators:
    """A resume gives them three states in turn: of the epoch's top, from before the batch's fetch, and of the save."""

    def __init__(self) -> None:
        self._found: dict[str, Any] = {}
        self._at_top: _States = {}
        self._before_fetch: dict[str, Any] | None = None
        self.stored: dict[str, _States] = {}

    def look_for_more(self) -> None:
        self._found = find()

    def note_top(self) -> None:
        self._at_top = randomness.read(self._found)

    def note_fetch(self) -> None:
        self._before_fetch = {name: randomness.raw_state(each) for name, each in self._found.items()}

    def forget_fetch(self) -> None:
        self._before_fetch = None

    def put_back(self, moment: str) -> None:
        randomness.write(self.stored.get(moment, {}), self._found)

    def state_dict(self) -> dict[str, _States]:
        now = randomness.read(self._found)
        before = {name: randomness.as_text(raw) for name, raw in (self._before_fetch or {}).items()}
        return {"top": self._at_top, "fetch": before or now, "save": now}

    def load_state_dict(self, state: dict[str, _States]) -> None:
        self.stored = state


def find() -> dict[str, Any]:
    """In the script's variables, and in the containers and objects of its own that those hold."""
    variables: dict[str, Any] = {}
    for frame in script_frames():
        variables = {**frame.f_globals, **frame.f_locals, **variables}
    seen = set(map(id, randomness.default_generators().values()))
    found: dict[str, Any] = {}
    # The outermost name of a generator counts.
    level = sorted(variables.items())
    for _ in range(_DEPTH + 1):
        deeper: list[tuple[str, Any]] = []
        for path, value in level:
            if id(value) not in seen and not path.startswith("__"):
                seen.add(id(value))
                if randomness.is_generator(value):
                    found[path] = value
                else:
                    deeper += ((f"{path}.{name}", part) for name, part in _parts_of(value))
        level = deeper
    return found


def may_draw_later(found: Mapping[str, Any]) -> bool:
    """False if only code above the loop names them, as for a `random_split`. Such a run needs no file for each rank."""
    frames = list(script_frames())
    if not found or not frames:
        return False
    names: set[str] = set()
    for each in dis.get_instructions(frames[0].f_code):
        if each.offset > frames[0].f_lasti and each.opname.startswith("LOAD"):
            if isinstance(each.argval, types.CodeType):
                names |= origins.names_in(each.argval)
            else:
                names |= set(map(str, each.argval)) if type(each.argval) is tuple else {str(each.argval)}
    for value in [each for frame in frames for each in (*frame.f_globals.values(), *frame.f_locals.values())]:
        for function in (*origins.functions_of(value), *origins.functions_of(type(value))):
            if all(function.__code__ is not frame.f_code for frame in frames):
                names |= origins.read_by(function).keys()
    return any("." in path or path in names for path in found)


def _parts_of(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        if len(value) <= _MOST_ITEMS:
            yield from list(value.items() if kind is dict else enumerate(value))
    elif any(base in (Dataset, Sampler, DataLoader, type) for base in kind.__mro__):
        return  # a loader keeps its own
    elif origins.is_own(kind) or issubclass(kind, Module):
        attributes = origins.attributes_of(value)
        yield from [*attributes.items(), *(attributes.get("_modules", {}) if issubclass(kind, Module) else {}).items()]
