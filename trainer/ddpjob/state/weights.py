"""Reads and loads a model's weights under their plain names, without the prefixes that DDP and `torch.compile` add.

So a checkpoint fits a model with or without those wrappers.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ddpjob.errors import Error

_COMPILED = "_orig_mod."
_KEYS_SHOWN = 5
_OLDER_SHARDING = ("FlatParameter", "ShardedTensor", "FullyShardedDataParallel")


def unwrap(model: torch.nn.Module, *more_wrappers: type[torch.nn.Module]) -> torch.nn.Module:
    """The model as it was before DDP and `torch.compile`."""
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel, *more_wrappers)
    while True:
        if "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, wrappers):
            model = model.get_submodule("module")
        else:
            return model


def own_state(model: torch.nn.Module) -> dict[str, Any]:
    """The live tensors, without the prefix that `torch.compile` gives a model or any part of it."""
    return {key.replace(_COMPILED, ""): value for key, value in model.state_dict(keep_vars=True).items()}


def own_parameters(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name.replace(_COMPILED, ""): parameter for name, parameter in model.named_parameters()}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def older_sharding(parts: Iterable[object]) -> str | None:
    """The class of the first module or parameter that is sharded without DTensors, and so cannot be saved."""
    return next((type(part).__name__ for part in parts if type(part).__name__ in _OLDER_SHARDING), None)


def load_into(model: torch.nn.Module, weights: Mapping[str, Any], origin: object) -> None:
    """Changes nothing unless every key and shape fits."""
    state = model.state_dict()
    state.update({key: weights[own] for own, key in matching_keys(state, weights, origin).items()})
    model.load_state_dict(state)


def matching_keys(state: Mapping[str, Any], weights: Mapping[str, Any], origin: object) -> dict[str, str]:
    """By each key of `weights`, its key in a model's `state`. Raises Error unless every key and shape fits."""
    keys = {key.replace(_COMPILED, ""): key for key in state}
    reshaped = [
        f"{own} {list(weights[own].shape)} -> {list(state[key].shape)}"
        for own, key in keys.items()
        if isinstance(state[key], torch.Tensor) and own in weights and weights[own].shape != state[key].shape
    ]
    differences = {
        "only in the model": [key for key in keys if key not in weights],
        "only in the checkpoint": [key for key in weights if key not in keys],
        "another shape": reshaped,
    }
    if any(differences.values()):
        listed = "; ".join(f"{kind}: {_some(found)}" for kind, found in differences.items() if found)
        raise Error(f"{origin} is of another model ({listed}). Use the same model, or another output folder.")
    return keys


def _some(keys: list[str]) -> str:
    more = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")
