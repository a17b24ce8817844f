"""Shards a model for `run.prepare` under `strategy="fsdp"`, so that all ranks start from one set of weights."""

import torch
from torch import nn

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.fsdp import first_weights, units
from ddpjob.session.group import Group
from ddpjob.session.session import Session
from ddpjob.state import checksums, dtensors, layout
from ddpjob.state.keys import Kind


def shard(model: nn.Module, session: Session, is_loaded: bool) -> dict[torch.Tensor, torch.Tensor]:
    """Returns each new parameter by the one that it replaces. With `is_loaded`, stored weights follow. Collective."""
    group, old = session.group, dict(model.named_parameters())
    is_blank = any(each.is_meta for each in (*old.values(), *model.buffers()))
    if dtensors.fsdp_units(model) or any(map(dtensors.is_dtensor, old.values())):
        dtensors.reshard(model)
        units.check_own_sharding(model, group)
        if is_blank:
            raise Error("this model is sharded and has no values. Give it some, or leave the sharding to run.prepare.")
        return {}
    twin = first_weights.Twin(model, units.names_in(model)) if is_blank else None
    if not is_loaded:
        _take_rank_0s([each.data for each in (*old.values(), *model.buffers()) if not each.is_meta], group)
    units.shard(model, group)
    for parameter in (each for each in old.values() if not each.is_meta):
        parameter.data = parameter.new_empty(0)  # the script or an optimizer may still hold it
    if twin is not None:
        key = session.cursor.seed, "first weights", session.registry.count(Kind.MODEL)
        with torch.random.fork_rng([each for each in group.devices if each.type == "cuda"]):
            twin.fill(model, group.device, lambda unit: _seed_torch(group.device, seeds.derive(*key, unit)), is_loaded)
        if group.is_main and not is_loaded:
            _say_how_it_starts(twin.doubtful, session)
    return {parameter: model.get_parameter(name) for name, parameter in old.items()}


def _say_how_it_starts(doubtful: list[str], session: Session) -> None:
    how = "a model on the meta device starts from its reset_parameters and init_weights, and not from its constructor"
    if doubtful:
        listed = ", ".join(doubtful[:3]) + (f" and {len(doubtful) - 3} more" if doubtful[3:] else "")
        session.log.warning("%s. So check %s, which the script has frozen or set once more", how, listed)
    else:
        session.log.info("%s", how)


def _take_rank_0s(tensors: list[torch.Tensor], group: Group) -> None:
    """As DDP does, but only where they differ. Writing to a model that maps a file would give each rank all of it."""
    by_rank = group.exchange(
        [checksums.checksum(each) if layout.can_hold(each) and each.numel() else "" for each in tensors]
    )
    for tensor, *sums in zip(tensors, *by_rank, strict=True):
        if len(set(sums)) > 1:
            group.broadcast(tensor, 0)


def _seed_torch(device: torch.device, seed: int) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
