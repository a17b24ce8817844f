"""Sorts what the script passes to `ddpjob.protect` into models, optimizers and the rest."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ddpjob.errors import Error
from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.values import Holder
from ddpjob.state import dtensors, randomness, schedules, weights, zero
from ddpjob.state.weights import parameters_of


class Protected:
    """Models and optimizers are the same on every rank. Each rank has its own of the rest, in `holders`."""

    def __init__(self, unnamed: Iterable[Any], named: Mapping[str, Any]) -> None:
        """Raises Error for what cannot be protected."""
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.holders: dict[str, Holder] = {}
        # The DDP wrappers around the models, once the first loop has looked for them.
        self.wrappers: list[DistributedDataParallel] = []
        # By a sharded model's id. After a forward pass its own `parameters()` may give gathered ones in their place.
        self._shards: dict[int, list[torch.nn.Parameter]] = {}
        # Of all that a resume restores.
        self._ids: set[int] = set()
        for position, item in enumerate(unnamed, 1):
            self._add(item, str(sum(key.isdecimal() for key in self.holders)), f"argument {position}")
        for name, item in named.items():
            self._add(item, name, name)
        if not self.optimizers:
            raise Error(
                "ddpjob.protect got no optimizer, and it counts an optimizer's steps. "
                "Pass it too: ddpjob.protect(model, optimizer)."
            )
        for optimizer in self.optimizers:
            if loose := [each for each in parameters_of(optimizer) if not self.covers(each)]:
                raise Error(
                    f"{type(optimizer).__name__} trains {len(loose)} parameter(s) that ddpjob.protect did not get, "
                    f"the first of shape {list(loose[0].shape)}. Pass their model to ddpjob.protect too."
                )

    @property
    def device(self) -> torch.device:
        devices = (each.device for optimizer in self.optimizers for each in parameters_of(optimizer))
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    def covers(self, item: object) -> bool:
        return id(item) in self._ids or id(getattr(item, "__dict__", None)) in self._ids

    def modules(self) -> list[torch.nn.Module]:
        return [module for model in self.models for module in model.modules()]

    def parameters(self) -> list[torch.nn.Parameter]:
        return [each for model in self.models for each in self._shards.get(id(model)) or model.parameters()]

    def tensors(self) -> list[torch.Tensor]:
        return [*self.parameters(), *(buffer for model in self.models for buffer in model.buffers())]

    def bare_tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{key} {path}": each
            for key, holder in self.holders.items()
            for path, each in holder.originals.items()
            if isinstance(each, torch.Tensor)
        }

    def schedulers(self) -> list[Any]:
        """Without Accelerate's wrapper."""
        held = (each for holder in self.holders.values() for each in holder.originals.values())
        bare = (getattr(each, "__dict__", {}).get("scheduler", each) for each in held)
        return list({id(each): each for each in bare if schedules.is_scheduler(each)}.values())

    def _add(self, item: Any, key: str, name: str) -> None:
        if item is None:  # a scheduler or a scaler that the script's options have turned off
            return
        if isinstance(item, DataLoader):
            return  # every loader is looked after anyway
        holder = None if values.is_replicated(item) else Holder(name, item, self.tensors)
        for each in holder.originals.values() if holder else [item]:
            if isinstance(each, torch.nn.Module):
                self._add_model(weights.unwrap(each))
            elif isinstance(each, Optimizer):
                self._add_optimizer(each)
            elif values.is_stateful(each):
                self._cover_parts(each)
            self._ids.add(id(each))
        if holder is not None:
            self.holders[key] = holder

    def _add_model(self, model: torch.nn.Module) -> None:
        dtensors.reshard(model)
        parts = [*model.modules(), *model.parameters()]
        if older := weights.older_sharding(parts):
            raise Error(
                f"ddpjob.protect cannot save a {older}. Shard the model with torch.distributed.fsdp.fully_shard, or "
                "leave out ddpjob.protect and let the script save by itself."
            )
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise Error("this model has lazy parameters. Call it once on an example batch before ddpjob.protect.")
        if id(model) not in self._ids:
            self.models.append(model)
            if any(map(dtensors.is_dtensor, parts)):
                self._shards[id(model)] = list(model.parameters())
            self._ids.update(map(id, parts))

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        if zero.is_zero(optimizer):  # it answers for its inner one
            self._ids.add(id(zero.inner(optimizer)))
            self.optimizers += [optimizer] * (id(optimizer) not in self._ids)
            self._ids.add(id(optimizer))
            return
        inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        # Accelerate's wrapper only passes calls on. Others, such as SAM, have state of their own as well.
        if id(optimizer) not in self._ids and all(each.state is not optimizer.state for each in inner):
            self.optimizers.append(optimizer)
        self._ids.add(id(optimizer))
        for each in inner:
            self._add_optimizer(each)

    def _cover_parts(self, owner: object) -> None:
        """Its `state_dict` answers for what it holds, as SequentialLR's does for its schedulers."""
        for _, part in values.walk(getattr(owner, "__dict__", None), ""):
            if isinstance(part, torch.nn.Module):
                self._ids.update(map(id, (*part.modules(), *part.parameters())))
            elif isinstance(part, torch.Tensor) or randomness.is_generator(part):
                self._ids.add(id(part))
            elif values.is_stateful(part) and not isinstance(part, Optimizer) and id(part) not in self._ids:
                self._ids.add(id(part))
                self._cover_parts(part)
