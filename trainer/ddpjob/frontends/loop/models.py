"""The wrappers that `run.prepare` puts around a model, for DDP, for DataParallel and for a single worker.

They apply autocast, and pass attributes through to the model. They all behave alike, so that a script that works on one
worker also works on many.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddpjob.errors import Error
from ddpjob.frontends.loop import gloo_threads, heap
from ddpjob.frontends.loop.data.transfer import map_leaves
from ddpjob.session.group import Group
from ddpjob.session.stopwatch import OwnTime
from ddpjob.state import dtensors, reducers, weights

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Mode:
    """What the loop is doing, as far as a model must know. One for all models of a run."""

    device_type: str
    half: torch.dtype | None
    own_time: OwnTime
    is_sharded: bool = False
    in_step: bool = False
    evaluating: bool = False
    # Gradients of this step's earlier micro-batches are waiting for the optimizer.
    accumulating: bool = False
    # A backward pass has reached a replicated model in this micro-batch.
    saw_gradient: bool = False

    def note_last_gradient(self, *_: object) -> None:
        self.saw_gradient = True
        self.own_time.pause()


class Prepared(nn.Module):
    """A model that has no replicas to keep in step: there is one worker."""

    module: nn.Module
    ddpjob_mode: Mode

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._forward_with(self.module, arguments, options)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gathered_parameters(self) -> list[torch.Tensor]:
        """Those that a backward pass reaches in the place of a sharded model's own."""
        return []

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self.ddpjob_mode.accumulating:
            super().zero_grad(set_to_none)

    def __getattr__(self, name: str) -> Any:
        """So that `model.config` and `model.generate` work as they did before `prepare`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """`model.temperature = t` must reach the code that reads it."""
        is_the_models = "ddpjob_mode" in vars(self) and name not in vars(self) and hasattr(self.module, name)
        if is_the_models and not name.startswith("_") and not hasattr(type(self), name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Takes the model's own keys too, which is what exports and `load_weights` have."""
        if all(key.startswith("module.") for key in state_dict):
            return super().load_state_dict(state_dict, *arguments, **options)
        return self.module.load_state_dict(state_dict, *arguments, **options)

    def _trains(self) -> bool:
        """DDP's forward runs collectives, and in evaluation ranks get different numbers of batches."""
        mode = self.ddpjob_mode
        return torch.is_grad_enabled() and (not mode.evaluating or (mode.in_step and self.module.training))

    def _forward_with(self, call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        mode = self.ddpjob_mode
        if mode.half is None:
            return call(*arguments, **options)
        with torch.autocast(mode.device_type, mode.half):
            output = call(*arguments, **options)
        # The loss is computed outside autocast, where half and full precision do not mix.
        return map_leaves(output, lambda leaf: leaf.float() if getattr(leaf, "dtype", None) == mode.half else leaf)


class Frozen(Prepared):
    """DDP refuses a model with nothing to train. This becomes `Replicated` when the script thaws a part of it."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self._trains() and any(parameter.requires_grad for parameter in self.module.parameters()):
            reducers.follow(self)
            if type(self) is not Frozen:
                return self.forward(*arguments, **options)
        return self._forward_with(self.module, arguments, options)


class Replicated(Prepared, DistributedDataParallel):
    # DDP averages gradients only if the forward pass went through it.
    went_through_ddp = False
    follows_thawing = True

    def forward(self, *arguments: Any, **options: Any) -> Any:
        trains = self._trains()
        self.went_through_ddp |= trains
        if not trains:
            return self._forward_with(self.module, arguments, options)
        if self.follows_thawing:
            reducers.follow(self)
        # Not a bound method: that is a new object each time, for which torch 2.6 would compile again.
        return self._forward_with(DistributedDataParallel.forward, (self, *arguments), options)

    def no_sync(self) -> Any:
        """With a static graph DDP fails if it skips an average too early. Averaging each time gives the same mean."""
        return contextlib.nullcontext() if self.static_graph else DistributedDataParallel.no_sync(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _sync_buffers(self) -> None:
        self.ddpjob_mode.own_time.pause()
        DistributedDataParallel._sync_buffers(self)
        self.ddpjob_mode.own_time.resume()


class Scattered(Prepared, nn.DataParallel[nn.Module]):
    """Splits each batch over one process's GPUs."""

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._forward_with(nn.DataParallel.forward, (self, *arguments), options)

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        """DataParallel's threads inherit that autocast is on, but not its precision."""

        def in_precision(replica: nn.Module) -> Any:
            return lambda *arguments, **options: self._forward_with(replica, arguments, options)

        return super().parallel_apply([in_precision(replica) for replica in replicas], inputs, kwargs)


def checked(model: nn.Module, device: torch.device, sync_batch_norm: bool, log: logging.Logger) -> nn.Module:
    if isinstance(model, Prepared | DistributedDataParallel | nn.DataParallel):
        raise Error(f"this model is wrapped in {type(model).__name__} already. Give run.prepare the bare model, once.")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise Error("this model has lazy parameters. Call it once on an example batch before run.prepare.")
    if sync_batch_norm and device.type == "cpu":
        log.warning("synchronized batch norm needs GPUs, so on CPUs batch norm is left as it is")
    elif sync_batch_norm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model


def place(model: nn.Module, device: torch.device) -> nn.Module:
    if any(each.is_meta or dtensors.is_dtensor(each) for each in model.parameters()):
        raise Error("this model is sharded, or on the meta device. For that, call ddpjob.init(strategy='fsdp').")
    return model.to(device)


def wrap(model: nn.Module, group: Group, mode: Mode, ddp_kwargs: Mapping[str, Any], log: logging.Logger) -> Prepared:
    if group.device.type == "cpu":
        heap.keep_freed_memory()
    wrapped: Prepared
    if group.size > 1:
        wrapped = Frozen()
        wrapped.module = model
        replicate = functools.partial(_replicate, wrapped, group, ddp_kwargs)
        if any(parameter.requires_grad for parameter in model.parameters()):
            replicate()
        if reducers.can_follow(wrapped):
            reducers.Reducers(wrapped, mode.note_last_gradient, replicate)
        else:
            wrapped.follows_thawing = False
    elif len(group.devices) > 1:
        wrapped = Scattered.__new__(Scattered)
        nn.DataParallel.__init__(wrapped, model, device_ids=list(group.devices))
    else:
        wrapped = Prepared()
        wrapped.module = model
    hidden = (vars(wrapped).keys() & vars(model).keys()) - vars(nn.Module()).keys() - {"device"}
    for name in sorted(name for name in hidden if group.is_main and not name.startswith("_")):
        log.warning("model.%s is the wrapper's own after prepare. Yours is run.unwrap(model).%s", name, name)
    wrapped.ddpjob_mode, wrapped.training = mode, model.training
    return wrapped


def _replicate(wrapped: Any, group: Group, ddp_kwargs: Mapping[str, Any]) -> None:
    """In place, since the script holds the wrapper. Collective."""
    model, own = wrapped.module, dict(vars(wrapped))
    vars(wrapped).clear()
    wrapped.__class__ = Replicated
    device_ids = [group.device.index] if group.device.type == "cuda" else None
    DistributedDataParallel.__init__(wrapped, model, **{"device_ids": device_ids, **ddp_kwargs})
    vars(wrapped).update(own)  # its hooks, its mode and what the script has set on it
    gloo_threads.tune_for(model)  # by now they have named themselves


def options_when_restored(model: nn.Module) -> dict[str, bool]:
    """Spares DDP its first broadcast where every rank has just loaded all of the model, and torch allows that."""
    loaded = {id(value) for value in model.state_dict(keep_vars=True).values()}
    is_whole = all(id(tensor) in loaded for tensor in (*model.parameters(), *model.buffers()))
    can_skip = "init_sync" in inspect.signature(DistributedDataParallel.__init__).parameters
    return {"init_sync": False} if is_whole and can_skip else {}


def unwrap(model: nn.Module) -> nn.Module:
    return weights.unwrap(model, Prepared)
