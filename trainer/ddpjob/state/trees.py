"""Splits a nested state dict into its tensors and the rest, and joins the two again.

The rest goes into `state.pt`, which ddpjob only ever reads with `weights_only=True`. A value that could not be loaded
that way is refused while saving, when the user can still fix the script.
"""

import io
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.state import dtensors, layout

_REFERENCE = "ddpjob.tensor"
_PLAIN = {type(None), bool, int, float, str}
_MAPPINGS = (dict, OrderedDict, Counter)


def split(value: Any, path: str, tensors: dict[str, torch.Tensor], owner: str) -> Any:
    """Moves tensors into `tensors`, each under its dotted path."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, torch.Tensor) and layout.can_hold(dtensors.local(value)):
        key = path
        while key in tensors:  # {"a.b": ..., "a": {"b": ...}}
            key += "'"
        tensors[key] = value
        return (_REFERENCE, key)
    prefix = f"{path}." if path else ""
    if kind in _MAPPINGS:
        rest = {_leaf(key, path, owner): split(item, f"{prefix}{key}", tensors, owner) for key, item in value.items()}
        return rest if kind is dict else kind(rest)
    if kind in (list, tuple):
        return kind(split(item, f"{prefix}{index}", tensors, owner) for index, item in enumerate(value))
    return _leaf(value, path, owner)


def join(rest: Any, fetch: Callable[[str], object]) -> Any:
    kind = type(rest)
    if kind is tuple and len(rest) == 2 and isinstance(rest[0], str) and rest[0] == _REFERENCE:
        return fetch(rest[1])
    if kind in _MAPPINGS:
        return kind({key: join(item, fetch) for key, item in rest.items()})
    if kind in (list, tuple):
        return kind(join(item, fetch) for item in rest)
    return rest


def map_values(tree: Any, change: Callable[[Any], Any]) -> Any:
    kind = type(tree)
    if kind in _MAPPINGS:
        return kind({key: map_values(item, change) for key, item in tree.items()})
    if kind in (list, tuple):
        return kind(map_values(item, change) for item in tree)
    return change(tree)


def dump(rest: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(rest, buffer)
    return buffer.getvalue()


def load(data: bytes, origin: object) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError):
        raise Error(
            f"{origin} holds something other than tensors and plain values, or is not a PyTorch file. "
            "ddpjob never runs code from a checkpoint, so it was not loaded."
        ) from None


def _leaf(value: Any, path: str, owner: str) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value).__module__ == "numpy" and type(value).__name__ != "ndarray" and hasattr(value, "item"):
        return value.item()  # as from a schedule written with np.cos
    try:
        load(dump(value), path)
    except (Error, pickle.PicklingError, TypeError, AttributeError):
        raise Error(
            f"the state of {owner} holds a {type(value).__name__} at {path!r}, which a checkpoint cannot load safely. "
            "Make its state_dict return only tensors, numbers, strings, and lists and dicts of those."
        ) from None
    return value
