"""Saves whatever `train()` or `fit()` changes in the trainer, its callbacks, the model's modules and the globals.

The frameworks save only what an object offers to save, and few objects offer anything. So this module compares each
attribute, and each of the script's global variables, with what it was when the call began. It saves those that differ.
"""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

import torch

from ddpjob.errors import Error
from ddpjob.frontends.calls.tables import TableDigester
from ddpjob.frontends.calls.trained import Trained
from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.digests import Digest, is_record
from ddpjob.state import dtensors, randomness

_DEPTH = 3
# A longer list or dict is data, and is not searched for objects.
_MOST_OBJECTS = 64
# Of a value at the start, so that a resume can undo what a hook has done to it a second time.
_FIRST_COPY_BYTES = 2**14
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_OF_EVERY_OPTIMIZER = frozenset(["state", "param_groups", "defaults"]) | {
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
}
_CONTAINERS = (dict, list, set, collections.deque)
_BUILT_IN = ("builtins", "collections")


class StoredAttributes(TypedDict):
    """Each is by its path, such as `trainer.current_flos`."""

    # The attribute names another object now, or its object has changed in place.
    assigned: dict[str, Any]
    changed: dict[str, Any]
    # Of generators and of objects with a `state_dict`.
    states: dict[str, Any]
    # Digests of what has changed and cannot be saved.
    unsaved: dict[str, int]


class _Found(NamedTuple):
    owner: Any
    key: Any
    value: Any


class _First(NamedTuple):
    value: Any
    digest: Digest | None
    copy: Any


class Attributes:
    def __init__(self, trained: Trained, roots: Mapping[str, Any], skipped: Collection[str]) -> None:
        """A root is an object or a dict of variables. `skipped` are paths that the front end looks after."""
        self.follow(trained, roots, skipped)
        self._first: dict[str, _First] = {}
        digester = TableDigester(trained)
        for path, (_, _, value) in self._walk().items():
            if type(value) in values.PLAIN:
                self._first[path] = _First(value, None, None)
            elif (digest := digester.digest(content := _content(value))) is not None:
                self._first[path] = _First(value, digest, self._copy(path, content, _FIRST_COPY_BYTES))

    def follow(self, trained: Trained, roots: Mapping[str, Any], skipped: Collection[str]) -> None:
        """What these have in addition counts as changed."""
        self._trained = trained
        self._roots = {**{f"model.{name}".rstrip("."): each for name, each in trained.model.named_modules()}, **roots}
        self._roots |= {f"optimizer {number}": each for number, each in enumerate(trained.optimizers)}
        self._skipped = skipped

    def read(self, most_bytes: int | None = None) -> StoredAttributes:
        """With `most_bytes` it leaves out larger values, and the result stays as it is when training goes on."""
        stored = StoredAttributes(assigned={}, changed={}, states={}, unsaved={})
        for path, value, content, digest in self._changes(self._walk()):
            if (copy := self._copy(path, content, most_bytes)) is None:
                stored["unsaved"][path] = digest.content if digest else 0
            elif content is not value:
                stored["states"][path] = copy
            else:
                is_same_object = path in self._first and self._first[path].value is value
                stored["changed" if is_same_object else "assigned"][path] = copy
        return stored

    def write(self, stored: StoredAttributes) -> list[str]:
        """Returns the paths that it could not restore."""
        found, lost = self._walk(), []
        mentioned = {*stored["assigned"], *stored["changed"], *stored["states"], *stored["unsaved"]}
        for path, value, content, _ in list(self._changes(found)):
            if path not in mentioned and path in self._first:
                self._undo(found[path], self._first[path], has_state=content is not value)
        for path, copy in (stored["assigned"] | stored["changed"] | stored["states"]).items():
            try:
                if path in stored["states"]:
                    _load(found[path].value, self._thaw(copy))
                elif path in stored["changed"] and path in self._first:
                    self._refill(found[path], self._first[path].value, self._thaw(copy))
                else:
                    owner, key, live = found.get(path) or self._place_for(path)
                    owner[key] = dtensors.placed_like(live, self._thaw(copy))
            except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, Error):
                lost.append(path)
        digester = TableDigester(self._trained)
        for path, content in stored["unsaved"].items():
            digest = digester.digest(_content(found[path].value)) if path in found else None
            lost += [path] * (digest is None or digest.content != content)
        return sorted(lost)

    def _changes(self, found: Mapping[str, _Found]) -> Iterator[tuple[str, Any, Any, Digest | None]]:
        digester = TableDigester(self._trained)
        for path, (_, _, value) in found.items():
            first = self._first.get(path)
            if type(value) in values.PLAIN:
                if first is None or type(first.value) is not type(value) or first.value != value:
                    yield path, value, value, None
            elif (digest := digester.digest(content := _content(value))) is not None and (
                first is None or first.value is not value or first.digest != digest
            ):
                yield path, value, content, digest

    def _undo(self, found: _Found, first: _First, has_state: bool) -> None:
        if first.digest is None:
            found.owner[found.key] = first.value
        elif first.copy is not None and has_state:
            _load(found.value, self._thaw(first.copy))
        elif first.copy is not None:
            self._refill(found, first.value, self._thaw(first.copy))

    def _refill(self, found: _Found, original: Any, content: Any) -> None:
        """In place, since the script may hold the same object under another name."""
        content = dtensors.placed_like(original, content)
        if isinstance(original, _CONTAINERS):
            content = values.refill(original, content)
        elif isinstance(original, torch.Tensor) and not original.is_inference():
            with torch.no_grad():
                content = values.refill_tensor(original, content)
        elif values.is_numpy(original) and original.ndim:
            original[...] = content
            content = original
        found.owner[found.key] = content

    def _copy(self, path: str, content: Any, most_bytes: int | None = None) -> Any:
        """None if it cannot be saved."""
        box: list[Any] = []
        holder = values.Holder(path, box, self._trained.tensors)
        # Only now, so that a restore builds it anew. Any kind of dict or list can be refilled from a plain one.
        is_own_kind = isinstance(content, dict | list) and not type(content).__module__.startswith(_BUILT_IN)
        box.append((dict if isinstance(content, dict) else list)(content) if is_own_kind else content)
        with contextlib.suppress(Error, RuntimeError, RecursionError):
            return holder.state_dict() if most_bytes is None else holder.copy_if_small(most_bytes)
        return None

    def _thaw(self, copy: Any) -> Any:
        box: list[Any] = []
        values.Holder(copy["value"]["at"], box, self._trained.tensors).load_state_dict(copy)
        return box[0]

    def _place_for(self, path: str) -> _Found:
        """Of an attribute that the call had added."""
        owner, _, name = path.rpartition(".")
        return _Found(self._namespaces[owner], name, None)

    def _walk(self) -> dict[str, _Found]:
        found: dict[str, _Found] = {}
        seen = set(map(id, self._roots.values()))
        self._namespaces: dict[str, Any] = {}

        def enter(path: str, item: Any, depth: int) -> None:
            owner = self._namespaces[path] = item if type(item) in (dict, list) else vars(item)
            skipped = _saved_otherwise(item)
            for key, value in list(enumerate(owner) if type(owner) is list else owner.items()):
                if key in skipped or (inner := f"{path}.{key}") in self._skipped or str(key).startswith("__"):
                    continue
                if type(value) in values.PLAIN:
                    found[inner] = _Found(owner, key, value)
                elif id(value) in seen or self._trained.covers(value):
                    continue
                elif not _holds_objects(value):
                    found[inner] = _Found(owner, key, value)
                    if issubclass(type(value), torch.nn.Module):
                        enter_module(inner, value)
                elif depth:
                    seen.add(id(value))
                    enter(inner, value, depth - 1)

        def enter_module(path: str, module: torch.nn.Module) -> None:
            """Of a teacher or a loss function. Its `state_dict` has neither a temperature nor the `training` flag."""
            for name, each in module.named_modules(prefix=path):
                if not self._trained.covers(each):
                    owner = self._namespaces[name] = vars(each)
                    for key, value in list(owner.items()):
                        if type(value) in values.PLAIN and key not in _OF_EVERY_MODULE:
                            found[f"{name}.{key}"] = _Found(owner, key, value)

        for path, root in self._roots.items():
            enter(path, root, _DEPTH)
        return found


def _saved_otherwise(item: Any) -> Collection[str]:
    if issubclass(type(item), torch.nn.Module):
        return _OF_EVERY_MODULE
    return _OF_EVERY_OPTIMIZER if issubclass(type(item), torch.optim.Optimizer) else ()


def _has_state(value: Any) -> bool:
    """A stream or a loader has a `state_dict` too, but finding the batch again puts it where it belongs."""
    is_data = issubclass(type(value), Iterable) and not issubclass(type(value), torch.nn.Module)
    return values.is_stateful(value) and not is_data


def _holds_objects(value: Any) -> bool:
    """Whether its parts are looked at one by one."""
    if type(value) in (dict, list):
        parts = value.values() if type(value) is dict else value
        return len(value) <= _MOST_OBJECTS and any(_is_object(each) or _lists_objects(each) for each in parts)
    return _is_own_object(value) and not _has_state(value)


def _lists_objects(value: Any) -> bool:
    """As the callbacks in a dict of a trainer's arguments."""
    return type(value) is list and len(value) <= _MOST_OBJECTS and any(map(_is_object, value))


def _is_object(value: Any) -> bool:
    return type(value) not in values.PLAIN and (
        _has_state(value) or randomness.is_generator(value) or _is_own_object(value)
    )


def _is_own_object(value: Any) -> bool:
    kind = type(value)
    return is_record(kind) and not issubclass(kind, (tuple, *_CONTAINERS)) and hasattr(value, "__dict__")


def _content(value: Any) -> Any:
    if randomness.is_generator(value):
        state = randomness.state_of(value)
        return [state[start : start + 4096] for start in range(0, len(state), 4096)]  # a digest reads no more of one
    if counts := _metric_counts(value):
        return {**value.state_dict(), **{name: owner[key] for name, (owner, key) in counts.items()}}
    return value.state_dict() if _has_state(value) else value


def _metric_counts(value: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """Where the metrics of torchmetrics keep what they have seen. Their `state_dict` leaves it out."""
    modules = value.named_modules() if issubclass(type(value), torch.nn.Module) else ()
    return {
        f"{name}:{key}": (vars(each), key)
        for name, each in modules
        if {"_defaults", "_update_count", "_computed"} <= vars(each).keys()
        for key in (*vars(each)["_defaults"], "_update_count", "_computed")
    }


def _load(value: Any, content: Any) -> None:
    if randomness.is_generator(value):
        randomness.set_state(value, "".join(content))
    else:
        for name, (owner, key) in _metric_counts(value).items():
            owner[key] = content.pop(name)
        value.load_state_dict(content)
