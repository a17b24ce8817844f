"""Chooses the layers that FSDP treats as units, and shards the model by them.

FSDP gathers the full weights of one unit at a time, so this choice decides how much memory a step takes.
"""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.state import dtensors

# A smaller layer that has no parts stays with the root. A model may well read its weight and never call it.
LEAST_LEAF_VALUES = 2**20


def names_in(model: nn.Module) -> list[str]:
    """The outermost layers in a `ModuleList` or `Sequential`, unless they share a weight with the rest of the model."""
    uses = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))

    def stands_alone(layer: nn.Module) -> bool:
        own = collections.Counter(id(each) for _, each in layer.named_parameters(remove_duplicate=False))
        is_called = type(layer).forward is not nn.Module.forward and not isinstance(
            layer, nn.Sequential | nn.ModuleList
        )
        is_worth_it = (
            bool(list(layer.children())) or sum(each.numel() for each in layer.parameters()) >= LEAST_LEAF_VALUES
        )
        return bool(own) and is_called and is_worth_it and all(uses[key] == count for key, count in own.items())

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if isinstance(module, nn.ModuleList | nn.Sequential) and stands_alone(child):
                yield prefix + name
            else:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def shard(model: nn.Module, group: Group) -> None:
    """In place. It moves one unit at a time to the device. Collective."""
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise Error(f"FSDP cannot shard {name}, which has no dimension. Give it the shape [1].")
    mesh = init_device_mesh(group.device.type, (group.size,))
    for name in (*names_in(model), ""):
        model.get_submodule(name).register_forward_hook(_unshared)
        fully_shard(model.get_submodule(name), mesh=mesh)


def check_own_sharding(model: nn.Module, group: Group) -> None:
    """Of a model that the script has sharded by itself."""
    parameters: list[Any] = list(model.parameters())
    is_whole_job = all(dtensors.is_dtensor(each) and each.device_mesh.size() == group.size for each in parameters)
    is_data_parallel = is_whole_job and len({each.device_mesh for each in parameters}) == 1
    cuts = (sum(not place.is_replicate() for place in each.placements) for each in parameters)
    if not (isinstance(model, FSDPModule) and is_data_parallel and max(cuts) == 1):
        raise Error(
            "run.prepare gives each rank its own batches, so a model that is sharded already must be so by fully_shard "
            "alone, root included, over all ranks. For tensor parallelism or a pipeline, use ddpjob.protect."
        )


def own_parameters(unit: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each as its module and its name there, without those of the units inside."""
    inner = (own_parameters(child) for child in unit.children() if not isinstance(child, FSDPModule))
    return [(unit, name) for name, _ in unit.named_parameters(recurse=False)] + [
        each for part in inner for each in part
    ]


def _unshared(_: nn.Module, __: object, output: Any) -> Any:
    """FSDP loses its hook on an output that is a view, if the model changes that in place."""
    return output.clone() if isinstance(output, torch.Tensor) and output.requires_grad and output._is_view() else output
