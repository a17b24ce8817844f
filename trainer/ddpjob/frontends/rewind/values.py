"""Saves one of the script's own objects, such as a dict, a scheduler or a generator, and restores it in place."""

import collections
import enum
import functools
import math
import pathlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.state import dtensors, layout, randomness

# A larger object, such as a moving average of the weights, is not copied into notes.
SMALL_BYTES = 2**20
PLAIN = frozenset([type(None), bool, int, float, str])
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# What can be built again from its name.
_BUILDERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_SEQUENCES, dict, collections.OrderedDict, collections.Counter, collections.defaultdict, int, float)
}
# `torch.load` takes these as they are.
_LOADABLE = (bytes, complex, torch.dtype, torch.device, torch.Size)
_CONSTANT = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type, enum.Enum, pathlib.PurePath, range)
_BYTES_PER_ITEM = 8


class _TooLarge(Exception):
    pass


def is_stateful(item: object) -> bool:
    return all(callable(getattr(type(item), name, None)) for name in ("state_dict", "load_state_dict"))


def is_replicated(item: object) -> bool:
    return isinstance(item, torch.nn.Module | torch.optim.Optimizer)


def walk(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """`item`, and all that its lists and dicts hold."""
    if type(item) in PLAIN:
        return
    yield path, item
    if isinstance(item, dict | list | tuple | collections.deque) and not is_stateful(item):
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from walk(inner, f"{path}[{key!r}]")


class Holder:
    """The script keeps references to what it has passed to `protect`, so a restore changes those objects in place.

    What the script has put into them since is built anew.
    """

    def __init__(self, name: str, root: Any, weights: Callable[[], Sequence[torch.Tensor]]) -> None:
        """`weights` gives the protected models' tensors. Raises Error for what cannot be saved."""
        self.name = name
        self.root = root
        self.restores_generators = True
        # A feed has put it where it belongs, and a second restore would move it.
        self.is_placed = False
        self._weights = weights
        if type(root) in PLAIN or (is_numpy(root) and not hasattr(root, "__len__")):
            raise Error(
                f"{name} is a {type(root).__name__}, which ddpjob.protect cannot change in place. Keep it in a dict, "
                "as in state = {'best': 0.0}, and pass that."
            )
        if isinstance(root, _CONSTANT + _LOADABLE):
            raise _unsavable(root, name)
        try:
            self.originals = dict(walk(root, name))
        except RecursionError:
            raise Error(f"{name} contains itself, so ddpjob.protect cannot save it. Pass its parts.") from None
        self._paths = {id(item): path for path, item in self.originals.items()}
        self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"value": _Freezer(self._paths, self._weights, math.inf).freeze(self.root, self.name)}

    def copy_if_small(self, most_bytes: int) -> dict[str, Any] | None:
        try:
            return {"value": _Freezer(self._paths, self._weights, most_bytes).freeze(self.root, self.name)}
        except _TooLarge:
            return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_placed:
            return
        try:
            with torch.no_grad():
                self._thaw(state["value"])
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            raise Error(
                f"the stored state does not fit {self.name} ({type(error).__name__}: {error}). Pass the same objects "
                "to ddpjob.protect, in the same order, or use another output folder."
            ) from None

    def _thaw(self, state: Any) -> Any:
        if type(state) is not dict:
            return state.clone() if isinstance(state, torch.Tensor) else state
        kind, content = state["is"], state["of"]
        original = self.originals.get(state["at"])
        if kind == "weight":
            weight = self._weights()[content]
            return weight if state["type"] == "Parameter" else weight.detach()  # a parameter may be a dict's key
        if kind == "numpy":
            return _thaw_array(content, original)
        if kind == "shard":
            shard = dtensors.rebuild(content[0], content[1], [original, *self._weights()])
            return shard if original is None else refill_tensor(original, shard)
        if kind == "tensor":
            return content.clone() if original is None else refill_tensor(original, content)
        if kind == "mapping":
            pairs = {self._thaw(key): self._thaw(item) for key, item in content}
            return refill(_build(state) if original is None else original, pairs)
        if kind == "sequence":
            items = [self._thaw(item) for item in content]
            if original is None:
                return _build(state, items)
            return original if isinstance(original, tuple | frozenset) else refill(original, items)
        original = self.originals[state["at"]]
        if kind == "stateful":
            if type(original).__name__ != state["type"]:
                raise TypeError(f"it was a {state['type']}, and is now a {type(original).__name__}")
            original.load_state_dict(self._thaw(content))
        elif kind == "generator" and self.restores_generators:
            randomness.set_state(original, content)
        return original


class _Freezer:
    """Turns a value into plain values and tensors. With a limit on its size, the result shares nothing with it."""

    def __init__(self, paths: dict[int, str], weights: Callable[[], Sequence[torch.Tensor]], most_bytes: float) -> None:
        self._paths = paths
        self._weights = weights
        self._bytes_left = most_bytes

    def freeze(self, value: Any, path: str) -> Any:
        if type(value) in PLAIN or type(value) in _LOADABLE:
            return value
        at = self._paths.get(id(value))
        described = {"at": at, "type": type(value).__name__}
        if isinstance(value, torch.Tensor):
            if (index := self._weight_indices.get(_memory_of(value))) is not None:
                # `best = model.state_dict()`, without a copy, follows the model. It must do so after a resume too.
                return {**described, "is": "weight", "of": index}
            if dtensors.is_dtensor(value):
                if at is None and not any(map(dtensors.is_dtensor, self._weights())):  # a resume would find no mesh
                    raise _unsavable(value, path)
                return {**described, "is": "shard", "of": [dtensors.describe(value), self._keep(dtensors.local(value))]}
            return self._keep(value) if at is None else {**described, "is": "tensor", "of": self._keep(value)}
        if is_numpy(value):
            content = [value.dtype.str, list(value.shape), self._keep(layout.as_tensor(value.tobytes()))]
            return {**described, "is": "numpy", "of": [*content, hasattr(value, "__len__")]}
        if at is not None and (is_replicated(value) or isinstance(value, _CONSTANT)):
            return {**described, "is": "kept", "of": None}
        if at is not None and randomness.is_generator(value):
            return {**described, "is": "generator", "of": randomness.state_of(value)}
        if at is not None and is_stateful(value):
            return {**described, "is": "stateful", "of": self.freeze(value.state_dict(), f"{path}.state_dict()")}
        if not isinstance(value, (dict, *_SEQUENCES)) or (at is None and not _can_build(value)):
            raise _unsavable(value, path)
        self._spend(_BYTES_PER_ITEM * len(value))
        if isinstance(value, dict):
            pairs = [[self.freeze(key, path), self.freeze(item, f"{path}[{key!r}]")] for key, item in value.items()]
            factory = getattr(value, "default_factory", None) if at is None else None
            return {**described, "is": "mapping", "of": pairs, "option": factory and factory.__name__}
        items = [item if type(item) in PLAIN else self.freeze(item, f"{path}[{n}]") for n, item in enumerate(value)]
        option = type(value).__module__ if _is_named_tuple(type(value)) else getattr(value, "maxlen", None)
        return {**described, "is": "sequence", "of": items, "option": option}

    @functools.cached_property
    def _weight_indices(self) -> dict[object, int]:
        return {memory: index for index, each in enumerate(self._weights()) if (memory := _memory_of(each))}

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._spend(tensor.numel() * tensor.element_size())
        return tensor.detach() if self._bytes_left == math.inf else tensor.detach().clone()

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise _TooLarge


def _memory_of(tensor: torch.Tensor) -> object:
    own = dtensors.local(tensor)
    return (own.data_ptr(), own.shape, own is tensor) if layout.can_hold(own) and own.numel() else None


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray | numpy.generic) and value.dtype.kind not in "OV"


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_make")


def _can_build(value: Any) -> bool:
    if _is_named_tuple(kind := type(value)):
        return getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return type(value) in _BUILDERS.values() and getattr(value, "default_factory", None) in (None, *_BUILDERS.values())


def _build(state: dict[str, Any], items: Sequence[Any] = ()) -> Any:
    option = state["option"]
    if state["type"] not in _BUILDERS and _is_named_tuple(named := vars(sys.modules[option])[state["type"]]):
        return named._make(items)
    kind = _BUILDERS[state["type"]]
    if kind is collections.defaultdict:
        return kind(option and _BUILDERS[option])
    return kind(items, option) if kind is collections.deque else kind(items)


def refill(container: Any, content: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():  # one by one, since a Counter's `update` adds
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)
    return container


def refill_tensor(original: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    if original.shape == stored.shape:
        return original.copy_(dtensors.placed_like(original, stored))
    original.data = stored.to(original.device, copy=True)
    return original


def _thaw_array(content: list[Any], original: Any) -> Any:
    import numpy

    dtype, shape, data, is_array = content
    array = numpy.frombuffer(layout.as_bytes(data), dtype).reshape(shape)
    if not is_array:
        return array[()]
    if original is None:
        return array.copy()
    original[...] = array
    return original


def _unsavable(value: Any, path: str) -> Error:
    if is_stateful(value):
        fix = "Store a copy of its state_dict() there, or pass the object itself to ddpjob.protect."
    elif randomness.is_generator(value):
        fix = "Make the generator before the call to ddpjob.protect, and pass it."
    else:
        fix = (
            "It takes objects with state_dict and load_state_dict, random generators, tensors, arrays, and dicts and "
            "lists of those and of plain values. For a simple object of your own, pass vars(it)."
        )
    return Error(f"{path} is a {type(value).__name__}, which ddpjob.protect cannot save. {fix}")


def copy_of(value: Any, most_bytes: int) -> dict[str, Any] | None:
    """As plain values and tensors, which `rebuild` takes. None if it is too large, or holds other objects."""
    if is_numpy(value) and value.nbytes > most_bytes:
        return None
    try:
        return {"value": _Freezer({}, list, most_bytes).freeze(value, "")}
    except (_TooLarge, Error, RecursionError):
        return None


def rebuild(copy: dict[str, Any]) -> Any:
    return Holder("", [], list)._thaw(copy["value"])
