"""Saves the variables that a guarded loop changes but that `protect` did not get, such as a counter or a meter.

A small, plain variable is saved, and a resume puts it back. Of any other, only a checksum is saved, so that a resume
can at least tell the user that it has lost the value.
"""

import contextlib
import signal
import weakref
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any, NamedTuple, TypedDict

import torch

from ddpjob.errors import Error
from ddpjob.frontends.guard import frames
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.rewind import flow, values
from ddpjob.frontends.rewind.digests import Digest, Digester, is_record
from ddpjob.frontends.rewind.values import Holder

_MOST_ITEMS = 2**17
_ATTRIBUTE_DEPTH = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class StoredVariables(TypedDict):
    """Each is by its path, such as `best` or `self.meter.sum`."""

    function: str
    # The loop has given the name another object, or has changed its object in place.
    assigned: dict[str, Any]
    changed: dict[str, Any]
    # Digests of what the loop has changed and cannot be saved, and of the tensors and models that it only reads.
    unsaved: dict[str, int]
    inputs: dict[str, int]


class _First(NamedTuple):
    """A variable at the loop's start."""

    get: Callable[[], Any]
    digest: Digest | None


class Variables:
    """Those of the frame that has one guarded loop. Make it during the loop's first fetch."""

    def __init__(self, protected: Protected, frame: FrameType) -> None:
        self._protected = protected
        self._code = frame.f_code
        self._uses = flow.uses_of_loop(frame.f_code.co_filename, frame.f_lineno)
        digester = Digester(protected)
        self._first = {path: _First(_reference(each), digester.digest(each)) for path, each in _walk(frame, protected)}

    def read(self, has_ended: bool) -> StoredVariables | None:
        if (frame := next((each for each in frames.script_frames() if each.f_code is self._code), None)) is None:
            return None
        stored = StoredVariables(function=self._code.co_name, assigned={}, changed={}, unsaved={}, inputs={})
        digester, uses, replaced = Digester(self._protected), self._uses, set[str]()
        for path, value in _walk(frame, self._protected):
            first, name = self._first.get(path), path.partition(".")[0]
            if path.rpartition(".")[0] in replaced or (path in uses.temporary and path == name):
                replaced.add(path)
                if path == name and (type(value) in (int, float) or (has_ended and name in uses.named_below)):
                    self._save(stored["assigned"], path, [value])
                continue
            if (digest := digester.digest(value)) is None:
                continue
            is_same_object = first is not None and first.get() is value
            if first is not None and first.digest == digest and (is_same_object or type(value) in values.PLAIN):
                if digest.has_tensors and name in uses.read and not has_ended:
                    stored["inputs"][path] = digest.content
                continue
            if is_same_object and _has_variables(value, path) and not isinstance(value, torch.nn.Module):
                continue  # its attributes come next
            replaced.add(path)
            group, content = (stored["changed"], value) if is_same_object else (stored["assigned"], [value])
            matters = path != name or path not in uses.assigned or path in uses.read | uses.read_below
            if (self._may_be_stop_flag(path, value) or not self._save(group, path, content)) and matters:
                stored["unsaved"][path] = digest.content
        return stored

    def _save(self, group: dict[str, Any], path: str, content: Any) -> bool:
        parts = content if type(content) is list and len(content) == 1 else [content]
        if any(isinstance(each, Sized) and not _is_short(each) for each in parts):
            return False
        with contextlib.suppress(Error, RuntimeError):
            holder = Holder(path, content, self._protected.tensors)
            is_plain = not any(map(values.is_stateful, holder.originals.values()))
            if is_plain and (copy := holder.copy_if_small(values.SMALL_BYTES)) is not None:
                group[path] = copy
        return path in group

    def _may_be_stop_flag(self, path: str, value: Any) -> bool:
        """A flag that a signal handler has set would stop every later attempt too."""
        if type(value) is not bool or path in self._uses.assigned:
            return False
        handlers = map(signal.getsignal, _STOP_SIGNALS)
        return any(callable(each) and each is not signal.default_int_handler for each in handlers)


def put_back(stored: StoredVariables, protected: Protected, only_numbers: bool) -> list[str]:
    """Call it during a fetch. Returns the variables that now differ from what they were."""
    if (frame := frames.loop_frame()) is None or frame.f_code.co_name != stored["function"]:
        return []
    now, lost = dict(_walk(frame, protected)), []
    for path, state in stored["assigned"].items():
        box: list[Any] = []
        owner, _, name = path.rpartition(".")
        try:
            Holder(path, box, protected.tensors).load_state_dict(state)
            if only_numbers and type(box[0]) not in (int, float):
                continue
            if owner:
                vars(now[owner])[name] = box[0]
            else:
                frames.assign(frame, name, box[0])
        except (Error, KeyError):
            lost.append(path)
    if only_numbers:
        return []
    for path, state in stored["changed"].items():
        try:
            Holder(path, now[path], protected.tensors).load_state_dict(state)
        except (Error, KeyError):
            lost.append(path)
    digester = Digester(protected)
    for path, content in (stored["unsaved"] | stored["inputs"]).items():
        digest = digester.digest(now[path]) if path in now else None
        if (digest and digest.content) != content and (path in now or path in stored["unsaved"]):
            lost.append(path)
    return sorted(lost)


def _walk(frame: FrameType, protected: Protected) -> Iterator[tuple[str, Any]]:
    """Every variable, and after each of the script's own objects its attributes."""

    def within(namespace: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in namespace.items():
            if not isinstance(name, str) or not name.isidentifier() or name.startswith("__"):
                continue
            yield (path := prefix + name), value
            if not _has_variables(value, path):
                continue
            if issubclass(type(value), torch.nn.Module):  # of what it has outside its state_dict, tensors are caches
                yield from within(
                    {key: each for key, each in vars(value).items() if type(each) in (int, float)}, f"{path}."
                )
            elif not protected.covers(value):
                yield from within(dict(vars(value)), f"{path}.")

    return within({**frame.f_globals, **frame.f_locals}, "")


def _has_variables(value: Any, path: str) -> bool:
    is_own = path == "self" or is_record(type(value))
    return is_own and path.count(".") < _ATTRIBUTE_DEPTH and hasattr(value, "__dict__")


def _is_short(value: Any) -> bool:
    """Before it is copied, which a large one is not worth."""
    is_array = isinstance(value, torch.Tensor) or values.is_numpy(value)
    return value.nbytes <= values.SMALL_BYTES if is_array else len(value) <= _MOST_ITEMS


def _reference(value: Any) -> Callable[[], Any]:
    """A weak one where it can be, so that a large temporary is freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
