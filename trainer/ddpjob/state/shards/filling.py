"""Loads a stored state into live models, optimizers and other objects, in place and one tensor at a time.

Each rank takes only its own block of a tensor. The stored state, the live object or both may be sharded.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch

from ddpjob.state import dtensors, trees, weights, zero
from ddpjob.state.arena import Arena
from ddpjob.state.leaves import Leaf, each_leaf


def fill_model(model: torch.nn.Module, outline: Mapping[str, Any], origin: object, others: Container[str] = ()) -> None:
    """Changes nothing unless every key and shape fits. `others` are keys that only other ranks have."""
    state = model.state_dict()
    keys = weights.matching_keys(state, {key: each for key, each in outline.items() if key not in others}, origin)
    for own, stored in outline.items():
        if own in others:
            each_leaf(stored, lambda leaf: leaf.skip())
        elif isinstance(stored, Leaf) and isinstance(state[keys[own]], torch.Tensor):
            stored.fill(state[keys[own]])
        else:
            state[keys[own]] = each_leaf(stored)
    model.load_state_dict(state)  # for a module whose `state_dict` has made copies


def optimizer_state(optimizer: Any, outline: Mapping[str, Any]) -> dict[str, Any]:
    """What `zero.inner(optimizer)` is to load. It reuses that one's tensors. Raises ValueError if it does not fit."""
    counts = [[len(each["params"]) for each in groups] for groups in (outline["param_groups"], optimizer.param_groups)]
    if counts[0] != counts[1]:
        raise ValueError(f"its groups had {counts[0]} parameters, and now have {counts[1]}")
    inner, state, arena = zero.inner(optimizer), {}, Arena()
    owned = set(map(id, weights.parameters_of(inner)))
    parameters = dict(enumerate(weights.parameters_of(optimizer)))
    for number, stored in outline["state"].items():
        parameter = parameters.get(number)
        if parameter is None:
            state[number] = each_leaf(stored)
        elif id(parameter) not in owned:
            each_leaf(stored, lambda leaf: leaf.skip())
        else:
            live = inner.state.get(parameter, {})
            state[number] = {
                name: _state_value(each, parameter, live.get(name), arena) for name, each in stored.items()
            }
    return zero.for_inner(optimizer, {**each_leaf({**outline, "state": None}), "state": state})


def object_state(item: Any, outline: Any) -> Any:
    """Of any other object. Where it holds a DTensor now, it gets one."""
    live: dict[str, torch.Tensor] = {}
    stored: dict[str, Any] = {}
    trees.split(item.state_dict(), "", live, type(item).__name__)
    rest = trees.split(each_leaf(outline, _stand_in), "", stored, type(item).__name__)

    def read(name: str) -> torch.Tensor:
        leaf: Leaf = stored[name].leaf
        like = live.get(name)
        if like is None or like.shape != leaf.shape:
            return leaf.whole()
        return leaf.fill(dtensors.empty_like(like, leaf.dtype))

    return trees.join(rest, read)


def _stand_in(leaf: Leaf) -> torch.Tensor:
    """So that `trees.split` gives it the name that a live tensor in its place has."""
    tensor = torch.empty(0)
    vars(tensor)["leaf"] = leaf
    return tensor


def _state_value(stored: Any, parameter: torch.Tensor, live: Any, arena: Arena) -> Any:
    if not isinstance(stored, Leaf) or stored.shape != parameter.shape or not stored.shape:
        return each_leaf(stored)
    if stored.stays_plain and dtensors.is_dtensor(parameter):
        return stored.whole()
    if isinstance(live, torch.Tensor) and (live.shape, live.dtype) == (stored.shape, stored.dtype):
        return stored.fill(live)
    own = dtensors.local(parameter)
    return stored.fill(dtensors.with_values(parameter, arena.empty(own.shape, stored.dtype, own.device)))
