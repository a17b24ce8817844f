"""Carries out `run.export`: writes a model as a `.pt`, `.safetensors` or `.onnx` file, for use outside ddpjob."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.frontends.loop.data.transfer import map_leaves
from ddpjob.state import dtensors, layout, weight_files, weights

SUFFIXES = (".pt", ".pth", ".safetensors", ".onnx")


def check(path: Path, example: Any, is_sharded: bool) -> None:
    if is_sharded and path.suffix == ".onnx":
        raise Error("an ONNX export cannot trace a sharded model. Export to .safetensors, and convert that.")
    if path.suffix not in SUFFIXES:
        raise Error(f"cannot tell the format of {path.name!r}. End the name with one of {', '.join(SUFFIXES)}.")
    if path.suffix == ".onnx" and example is None:
        raise Error("an ONNX export traces the model. Pass example= with one batch of its inputs.")
    if path.suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise Error("an ONNX export needs two more packages: pip install onnx onnxscript")


def write(model: torch.nn.Module, path: Path, example: Any, device: torch.device) -> None:
    """An earlier file at `path` stays until the new one is whole."""
    with weight_files.replacing_in(path) as unfinished:  # a large ONNX model has its weights beside it
        _write_format(model, unfinished / path.name, example, device)


def write_sharded(model: torch.nn.Module, path: Path, is_writer: bool) -> None:
    """Gathers one tensor at a time. Only for a .pt file does the writer keep them all. Collective."""
    state = weights.own_state(model)

    @torch.no_grad()
    def gather(key: str) -> torch.Tensor:
        whole: torch.Tensor = state[key].full_tensor() if dtensors.is_dtensor(state[key]) else state[key]
        return whole

    if path.suffix != ".safetensors":
        gathered = ((key, gather(key)) for key in state)
        whole = {key: _on_cpu(each) for key, each in gathered if is_writer}
        if is_writer:
            with weight_files.replacing_in(path) as unfinished:
                _write_pickled(whole, unfinished / path.name)
    elif is_writer:
        weight_files.write(path, _tensors_only(state), gather, {})
    else:
        for key in (key for key, entry in layout.lay_out(_tensors_only(state)).entries.items() if entry.size):
            gather(key)


def _tensors_only(state: dict[str, Any]) -> dict[str, Any]:
    held = {key for key, item in state.items() if torch.is_tensor(item) and layout.can_hold(dtensors.local(item))}
    if odd := [key for key in state if key not in held]:
        raise Error(f"safetensors cannot hold {', '.join(odd)}. Export to a .pt file instead.")
    return state


def _write_format(model: torch.nn.Module, path: Path, example: Any, device: torch.device) -> None:
    if path.suffix == ".onnx":
        _write_onnx(model, path, map_leaves(example, lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf))
        return
    state = weights.own_state(model)
    if path.suffix != ".safetensors":
        _write_pickled(_on_cpu(state), path)
        return
    with path.open("wb") as file:
        file.writelines(layout.chunks(_tensors_only(state)))


def _on_cpu(state: Any) -> Any:
    return map_leaves(state, lambda leaf: leaf.detach().cpu() if torch.is_tensor(leaf) else leaf)


def _write_pickled(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _write_onnx(model: torch.nn.Module, path: Path, example: Any) -> None:
    named = isinstance(example, dict)
    inputs = () if named else tuple(example) if isinstance(example, tuple | list) else (example,)

    def any_batch_size(leaf: Any) -> Any:
        return {0: torch.export.Dim.AUTO} if torch.is_tensor(leaf) and leaf.dim() else None

    modes = {module: module.training for module in model.modules()}
    try:
        program = torch.onnx.export(
            model.eval(),
            inputs,
            kwargs=example if named else None,
            dynamic_shapes=map_leaves(example if named else inputs, any_batch_size),
            dynamo=True,
            verbose=False,
        )
    finally:
        for module, training in modes.items():
            module.training = training
    assert program is not None
    program.save(path)
