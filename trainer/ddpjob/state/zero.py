"""Saves and loads a `ZeroRedundancyOptimizer`, without its own `state_dict`, which gathers all state on one rank.

Instead each rank stores the state that it owns, under the numbers that its parameters have in the whole optimizer. So
the ranks' states together are the `state_dict` of a plain optimizer.
"""

from typing import Any

from ddpjob.errors import Error
from ddpjob.state.weights import parameters_of


def is_zero(item: object) -> bool:
    return any(each.__name__ == "ZeroRedundancyOptimizer" for each in type(item).__mro__)


def inner(optimizer: Any) -> Any:
    """The one that holds this rank's state."""
    if not is_zero(optimizer):
        return optimizer
    if optimizer._overlap_with_ddp:
        raise Error(
            "with overlap_with_ddp=True, ZeroRedundancyOptimizer steps inside the backward pass, and ddpjob cannot "
            "save its state. Leave that option out."
        )
    return optimizer.optim


def state_dict(item: Any) -> dict[str, Any]:
    """Of any object. Not collective."""
    if not is_zero(item):
        state: dict[str, Any] = item.state_dict()
        return state
    numbers, held = {id(each): n for n, each in enumerate(parameters_of(item))}, inner(item).state
    groups = [{**group, "params": [numbers[id(each)] for each in group["params"]]} for group in item.param_groups]
    return {"state": {numbers[id(each)]: values for each, values in held.items()}, "param_groups": groups}


def for_inner(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Gives a ZeRO optimizer its settings, and returns what its inner one is to load."""
    if not is_zero(optimizer):
        return state
    numbers, groups = {id(each): n for n, each in enumerate(parameters_of(optimizer))}, []
    for outer, own, stored in zip(
        optimizer.param_groups, inner(optimizer).param_groups, state["param_groups"], strict=True
    ):
        settings = {name: value for name, value in stored.items() if name not in ("params", "param_names")}
        outer.update(settings)
        groups.append({**settings, "params": [numbers[id(each)] for each in own["params"]]})
    return {"state": state["state"], "param_groups": groups}
