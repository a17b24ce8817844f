"""Saves and restores the state that samplers and datasets keep in their attributes, such as a counter.

Most of their attributes are data, which a restarted script makes again. So we take a checksum of each attribute at the
start, called the baseline, and save only those that differ from it.
"""

import collections
import contextlib
import functools
import itertools
import marshal
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ddpjob.frontends.rewind import origins, values
from ddpjob.state import layout, randomness, trees

# By the attribute's path. Plain values and tensors only.
Changes = dict[str, Any]

# A sampler's order is worth saving at any usual size. What is large in a dataset is a cache, or data.
ORDER_BYTES, SAMPLES_BYTES = 2**30, values.SMALL_BYTES
_TRAVELLING_BYTES = 2**14
_DEPTH = 6
# A longer list is data, and holds no parts.
_MOST_PARTS = 32
_SAMPLED = 512
_READ_WHOLE = 2**17


class Digest(NamedTuple):
    # The same in every process.
    content: int
    # torch counts a tensor's changes, also those outside the sample.
    version: int = 0


class Attribute(NamedTuple):
    value: Any
    # The `vars` that hold it. None for a generator, and for what a part only reads, such as a global.
    owner: dict[str, Any] | None = None
    name: str = ""


class DataState:
    def __init__(self, roots: Mapping[str, object], most_bytes: int, apart_from: Iterable[object] = ()) -> None:
        self._roots, self._most_bytes, self._apart_from = roots, most_bytes, list(apart_from)
        self.baseline: dict[str, Digest] = {}
        self._identities: dict[str, int] = {}
        self._filled: set[str] = set()

    def attributes(self) -> dict[str, Attribute]:
        seen = set(map(id, self._apart_from))
        return dict(each for path, root in self._roots.items() for each in _walk(root, path, seen, _DEPTH, True))

    def digests(self) -> dict[str, Digest]:
        return {path: digest(each.value) for path, each in self.attributes().items()}

    def set_baseline(self) -> None:
        self.baseline = self.digests()
        attributes = self.attributes()
        self._identities = {path: id(each.value) for path, each in attributes.items()}
        self._filled = {path for path, each in attributes.items() if not _is_empty(each.value)}

    def began_empty(self, path: str) -> bool:
        return path not in self._filled

    def changed(self, since: Mapping[str, Digest] | None = None) -> dict[str, Attribute]:
        before = self.baseline if since is None else since
        return {
            path: each
            for path, each in self.attributes().items()
            if ((each.owner is not None and each.name) or randomness.is_generator(each.value))
            and digest(each.value) != before.get(path)
        }

    def changes(self, since: Mapping[str, Digest] | None = None) -> Changes:
        """All that has changed in an object, or none of it: a flag must not come back without its open file."""
        changed = self.changed(since)
        saved: Changes = {}
        unsaved_owners = set()
        for path, each in changed.items():
            if each.owner is None:
                saved[path] = ["generator", randomness.state_of(each.value)]
            elif (copy := values.copy_of(each.value, self._most_bytes)) is None:
                unsaved_owners.add(id(each.owner))
            else:
                saved[path] = ["in place" if self._identities.get(path) == id(each.value) else "new", copy]
        return {path: change for path, change in saved.items() if id(changed[path].owner) not in unsaved_owners}

    def put(self, changes: Changes) -> None:
        attributes = self.attributes() if changes else {}
        owners = {path.rpartition(".")[0]: each.owner for path, each in attributes.items() if each.owner is not None}
        for path, (how, content) in changes.items():
            parent, _, name = path.rpartition(".")
            current: Any = attributes[path].value if path in attributes else None
            if how == "generator" and randomness.is_generator(current):
                randomness.set_state(current, content)
            elif how != "generator" and parent in owners:
                value = values.rebuild(content)
                if not (how == "in place" and _refill(current, value)):
                    owners[parent][name] = value.to(current.device) if _are_tensors(current, value) else value
                    self._identities.pop(path, None)
            self.baseline.pop(path, None)  # so that it is saved from now on


class FetchWatch:
    """Notices that fetching a sample changes the dataset: it counts, or draws from a generator of its own."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.state = DataState(roots, _TRAVELLING_BYTES)
        self.state.set_baseline()
        self.has_changed = False
        attributes = self.state.attributes()
        self._counters = [each for each in attributes.values() if each.name and type(each.value) in (int, float)]
        self._generators = [each.value for each in attributes.values() if randomness.is_generator(each.value)]
        self._numbers: list[Any] = []
        self._draws: list[Any] = []
        self._tallies: dict[str, Digest] | None = None
        self._is_first = True

    def before_fetch(self) -> None:
        if not self.has_changed:
            self._numbers, self._draws = self._read_numbers(), list(map(randomness.raw_state, self._generators))
            self._tallies = self._read_tallies() if self._is_first else None

    def after_fetch(self) -> None:
        self.has_changed = (
            self.has_changed
            or self._numbers != self._read_numbers()
            or not all(map(randomness.are_equal, self._draws, map(randomness.raw_state, self._generators)))
            or (self._is_first and self._tallies != self._read_tallies())
        )
        self._is_first = False

    def _read_numbers(self) -> list[Any]:
        return [(owner or {}).get(name, default) for default, owner, name in self._counters]

    def _read_tallies(self) -> dict[str, Digest]:
        """Such as visits by sample. A container of anything but integers is taken for a cache."""
        return {path: digest(each.value) for path, each in self.state.attributes().items() if _is_tally(each.value)}


def as_text(state: Any) -> str:
    return trees.dump(state).hex()


def from_text(text: str) -> Any:
    return trees.load(bytes.fromhex(text), "the stored state of a loader")


def digest(value: Any) -> Digest:
    if randomness.is_generator(value):
        return Digest(zlib.crc32(randomness.state_of(value).encode()))
    tensors = value if type(value) is tuple and len(value) <= _MOST_PARTS else [value]
    version = sum(each._version for each in tensors if isinstance(each, torch.Tensor) and not each.is_inference())
    try:
        return Digest(zlib.crc32(repr(_sample(value, _SAMPLED)).encode(errors="backslashreplace")), version)
    except RuntimeError:  # another thread is changing it
        return Digest(0)


def _sample(value: Any, count: int) -> Any:
    kind = type(value)
    if kind in values.PLAIN or kind is range:
        return value[:256] if kind is str else value
    if issubclass(kind, torch.Tensor):
        if not value.is_cpu or not layout.can_hold(value) or not value.is_contiguous():
            return tuple(value.shape), value.data_ptr() * (not value.is_cpu)  # a look would wait for the GPU
        return tuple(value.shape), value.detach().view(-1)[:: value.numel() // (count + 1) + 1].tolist()
    if values.is_numpy(value):
        part = value if value.size <= _READ_WHOLE else value.flat[:: value.size // 64]
        return value.shape, zlib.crc32(part.tobytes())
    if issubclass(kind, set | frozenset):
        return len(value)
    if not issubclass(kind, dict | list | tuple | collections.deque):
        return kind.__name__
    if kind is list and 0 < len(value) <= _READ_WHOLE and type(value[0]) in (int, float):
        with contextlib.suppress(ValueError):
            return zlib.crc32(marshal.dumps(value, 2))
    if not count or not value:
        return len(value)
    if isinstance(value, list | tuple):
        items = list(value[:: len(value) // (count + 1) + 1])
    else:
        items = list(itertools.islice(value.items() if isinstance(value, dict) else value, count))
    return len(value), [_sample(each, count // max(2, len(items))) for each in items]


def _is_empty(value: Any) -> bool:
    if type(value) is list:
        return not value or value[0] is None
    return value is None or value is False or (isinstance(value, dict | set) and not value)


def _is_tally(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point()
    if values.is_numpy(value):
        return value.dtype.kind in "iu"
    if isinstance(value, dict | list):
        return type(next(iter(value.values() if isinstance(value, dict) else value), None)) is int
    return False


def _are_tensors(*items: Any) -> bool:
    return all(isinstance(each, torch.Tensor) for each in items)


def _refill(current: Any, value: Any) -> bool:
    """In place, since an iterator or the script may hold it too."""
    if type(current) is not type(value):
        return False
    if isinstance(current, list | dict | set | collections.deque):
        values.refill(current, value)
        return True
    if getattr(current, "ndim", 0) and (current.shape, current.dtype) == (value.shape, value.dtype):
        with torch.no_grad():
            current[...] = value
        return True
    return False


def _walk(item: Any, path: str, seen: set[int], depth: int, may_write: bool) -> Iterator[tuple[str, Attribute]]:
    kind: Any = type(item)  # `isinstance` would run the code of proxies
    if kind in values.PLAIN or id(item) in seen or not depth or issubclass(kind, _NO_PARTS):
        return
    seen.add(id(item))
    parts: Iterable[tuple[Any, Any]] = ()
    if randomness.is_generator(item):
        yield path, Attribute(item)
    elif issubclass(kind, list | tuple | dict) and kind.__module__ in ("builtins", "collections"):
        parts = () if len(item) > _MOST_PARTS else list(item.items() if isinstance(item, dict) else enumerate(item))
    elif kind is types.MethodType:
        parts = [("self", item.__self__)]
    elif kind is functools.partial:
        parts = [("function", item.func), *enumerate(item.args), *item.keywords.items()]
    elif kind is types.FunctionType:
        yield from _surroundings(origins.read_by(item), path, seen, depth)
    elif not kind.__module__.startswith("ddpjob.") or origins.is_own(kind):
        attributes = origins.attributes_of(item)
        is_module = issubclass(kind, torch.nn.Module)
        parts = [
            (name, part)
            for name, part in list(attributes.items())
            if not (is_module and name in _OF_EVERY_MODULE and name != "_modules")
        ]
        if _keeps_state(kind):
            owner = attributes if may_write else None
            yield f"{path}.", Attribute(None, owner)  # so that an attribute which is set later finds its object
            # A class's default counts as the object's value, until the object has its own.
            for name, part in [*origins.defaults_of(kind).items(), *parts]:
                if not randomness.is_generator(part) and name not in origins.statistics_of(kind):
                    yield f"{path}.{name}", Attribute(part, owner, name)
    for name, part in parts:
        yield from _walk(part, f"{path}.{name}", seen, depth - 1, may_write)
    if may_write and origins.is_own(kind):
        yield from _surroundings(origins.read_by(kind), path, seen, depth)


def _surroundings(read: Mapping[str, Any], path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Attribute]]:
    for name, value in read.items():
        if not randomness.is_generator(value):
            yield f"{path} reads {name}", Attribute(value)
        yield from _walk(value, f"{path} reads {name}", seen, min(depth - 1, 2), may_write=False)


def _keeps_state(kind: type) -> bool:
    is_data = any(base in (Dataset, Sampler) for base in kind.__mro__)
    return origins.is_own(kind) or (is_data and not kind.__module__.startswith("accelerate."))


_NO_PARTS = (type, types.ModuleType, torch.Tensor, DataLoader, torch.optim.Optimizer)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
