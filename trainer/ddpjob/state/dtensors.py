"""Helpers for DTensors, the sharded tensors of FSDP and tensor parallelism.

They find the block that this rank holds and its place in the whole tensor, and build a DTensor again from stored
values.
"""

import functools
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ddpjob.errors import Error

_PLACEMENT_FIELDS = ("dim", "split_factor", "reduce_op")

Sizes = tuple[int, ...]


def is_dtensor(value: object) -> bool:
    """Without importing them, which a script that has none should not pay for."""
    module = sys.modules.get("torch.distributed.tensor")
    return issubclass(type(value), getattr(module, "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """This rank's values, in the tensor's own memory."""
    own: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return own


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where `local(tensor)` begins in each dimension. Raises Error unless it is one block of the whole."""
    if not is_dtensor(tensor):
        return (0,) * len(tensor.shape)
    block = _block(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    if block is None or (block[0] != local(tensor).shape and local(tensor).numel()):
        raise Error(
            f"a DTensor of shape {list(tensor.shape)} has the placements {tensor.placements}, and ddpjob saves only "
            "those of which each rank holds one block. Redistribute it to Shard and Replicate placements."
        )
    return tuple(block[1])


def block_of(whole: torch.Tensor, offsets: Iterable[int], shape: Iterable[int]) -> torch.Tensor:
    return whole[tuple(slice(start, start + length) for start, length in zip(offsets, shape, strict=True))]


@torch.no_grad()
def take_part(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Gives `target`, which may be a DTensor, this rank's block of `whole`."""
    if (own := local(target)).numel():
        own.copy_(block_of(whole, offsets_of(target), own.shape))
    return target


def empty_like(model: Any, dtype: torch.dtype) -> torch.Tensor:
    """With no collective, and several times as fast as torch's."""
    return with_values(model, torch.empty(local(model).shape, dtype=dtype, device=local(model).device))


def with_values(model: Any, own: torch.Tensor) -> torch.Tensor:
    """A tensor that is placed as `model` is, and whose local part is `own`."""
    return _from_local(own, model.device_mesh, model.placements, model.shape) if is_dtensor(model) else own


def placed_like(live: Any, stored: Any) -> Any:
    """`stored`, with this rank's part of each whole tensor whose counterpart in `live` is a DTensor."""
    if isinstance(live, Mapping) and isinstance(stored, dict):
        stored.update({key: placed_like(live[key], each) for key, each in stored.items() if key in live})
    elif isinstance(live, list) and isinstance(stored, list) and len(live) == len(stored):
        stored[:] = map(placed_like, live, stored)
    elif is_dtensor(live) and type(stored) is torch.Tensor and stored.shape == live.shape:
        return take_part(empty_like(live, stored.dtype), stored)
    return stored


def first_rank(tensor: Any) -> int:
    return _ranks(tensor.device_mesh)[0]


def describe(tensor: Any) -> dict[str, Any]:
    """As plain values, from which `rebuild` makes it again."""
    placements = [
        [type(each).__name__, {name: getattr(each, name) for name in _PLACEMENT_FIELDS if hasattr(each, name)}]
        for each in tensor.placements
    ]
    return {"mesh": _mesh_key(tensor.device_mesh), "placements": placements, "shape": list(tensor.shape)}


def rebuild(description: dict[str, Any], own: torch.Tensor, others: Iterable[object]) -> torch.Tensor:
    """On the mesh of one of `others`. Raises ValueError if the ranks are now arranged in another way."""
    from torch.distributed.tensor import placement_types

    known: list[Any] = list(filter(is_dtensor, others))
    meshes = (each.device_mesh for each in known if _mesh_key(each.device_mesh) == description["mesh"])
    if (mesh := next(meshes, None)) is None:
        shape = " x ".join(map(str, description["mesh"][0]))
        raise ValueError(
            f"it holds a part of a DTensor. Resume on a mesh of {shape} workers, or keep such tensors in a module"
        )
    placements = [getattr(placement_types, name)(**fields) for name, fields in description["placements"]]
    return _from_local(own.to(mesh.device_type, copy=True), mesh, placements, torch.Size(description["shape"]))


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP empties a gathered parameter after its use. Reading one that the script still holds would crash."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward one, FSDP leaves gathered parameters in the place of the DTensors."""
    for unit in fsdp_units(model):
        unit.reshard()


def holds_back_gradients(model: torch.nn.Module) -> bool:
    """FSDP was told not to reduce them yet, and keeps them where the shards' `grad` does not show them."""
    states = [unit._get_fsdp_state() for unit in fsdp_units(model)]
    groups = [
        each
        for state in states
        for each in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if each
    ]
    return any(group._partial_reduce_output is not None for group in groups) or any(
        each.unsharded_accumulated_grad is not None
        or getattr(vars(each).get("_unsharded_param"), "grad", None) is not None
        for group in groups
        for each in group.fsdp_params
    )


def fsdp_units(model: torch.nn.Module) -> list[Any]:
    """Each comes before the units inside it."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [module for module in model.modules() if isinstance(module, kind)] if kind else []


def _from_local(own: torch.Tensor, mesh: Any, placements: Any, shape: torch.Size) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(own, mesh, placements, shape=shape, stride=stride)


def _mesh_key(mesh: Any) -> list[list[int]]:
    return [list(mesh.shape), list(_ranks(mesh))]


@functools.cache
def _ranks(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


@functools.cache
def _block(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> tuple[Sizes, Sizes] | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    for index, each in enumerate(placements):
        # FSDP on top of tensor parallelism is strided by just as much as the later dimensions of the mesh undo.
        later = (n for n, other in enumerate(placements) if n > index and getattr(other, "dim", -1) == each.dim)
        if each.is_partial() or (
            hasattr(each, "split_factor") and each.split_factor != math.prod(map(mesh.size, later))
        ):
            return None
    return compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
