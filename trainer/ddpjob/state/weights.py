"""A model's weights under its own keys, and reading them from a checkpoint or an export."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.state import layout, trees
from ddpjob.state.keys import FIRST_MODEL
from ddpjob.state.references import Reference, references_in
from ddpjob.storage.manifest import MANIFEST, MODEL_FILE, STATE_FILE, Damaged, frozen_files, verify
from ddpjob.storage.rereading import reread
from ddpjob.storage.store import Store

_COMPILED = "_orig_mod."
_KEYS_SHOWN = 5
_SHARDED = ("DTensor", "FlatParameter", "ShardedTensor", "FullyShardedDataParallel", "ZeroRedundancyOptimizer")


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


def first_sharded(parts: Iterable[object]) -> str | None:
    """The class of the first module, parameter or optimizer of which each rank holds only a share."""
    return next((type(part).__name__ for part in parts if type(part).__name__ in _SHARDED), None)


def load_into(model: torch.nn.Module, weights: Mapping[str, Any], origin: object) -> None:
    """Changes nothing unless every key and shape fits."""
    state = model.state_dict()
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
    state.update({key: weights[own] for own, key in keys.items()})
    model.load_state_dict(state)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The first model's state dict, from a checkpoint's folder, an output folder or an export."""
    path = Path(path)
    try:
        return reread(path, lambda: _read(path))
    except (Damaged, ValueError) as damage:
        raise Error(f"{path} is damaged: {damage}. Use another checkpoint.") from None
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}.") from None


def _read(path: Path) -> dict[str, Any]:
    if path.is_file():
        return _load_export(path)
    if (path / MANIFEST).exists():
        verify(path)
    elif newest := Store(path.parent if path.name == "checkpoints" else path).newest_whole(_warn):
        path = newest[0]
    else:
        raise Error(f"there is no checkpoint at {path}. Give a checkpoint's folder, an output folder or an export.")
    stored = trees.load((path / STATE_FILE).read_bytes(), path / STATE_FILE)["objects"]
    if str(FIRST_MODEL) not in stored:
        raise Error(f"the checkpoint {path} holds no model. Pass the model to run.prepare when training.")
    state = dict(trees.join(stored[str(FIRST_MODEL)]["state"], _load_export(path / MODEL_FILE).__getitem__))
    return state | _load_frozen(path, references_in(state))


def _load_frozen(folder: Path, references: Mapping[str, Reference]) -> dict[str, torch.Tensor]:
    needed = {each.file for each in references.values()}
    files = {file: _load_export(path) for path, file in frozen_files(folder).items() if file in needed}
    return {key: files[each.file][each.name] for key, each in references.items()}


def _load_export(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        file = layout.map_file(path)
        return {key: entry.view(file).clone() for key, entry in layout.read_entries(file).items()}
    state = trees.load(path.read_bytes(), path)
    if not isinstance(state, Mapping):
        raise Error(f"{path} holds a {type(state).__name__}, not a state dict.")
    return dict(state)


def _some(keys: list[str]) -> str:
    more = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _warn(message: str) -> None:
    logging.getLogger("ddpjob").warning(message)
