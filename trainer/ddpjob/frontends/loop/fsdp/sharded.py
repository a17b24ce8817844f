"""The wrapper that `run.prepare` puts around a model that is sharded with FSDP.

FSDP needs all ranks in every forward pass, but in an evaluation the ranks may have different numbers of batches. So
there the wrapper has each rank go on serving its shards until all the others are done.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method

from ddpjob.frontends.loop.fsdp import units
from ddpjob.frontends.loop.models import Mode, Prepared
from ddpjob.session.group import Group
from ddpjob.session.shards.course import Course
from ddpjob.state import dtensors

_DONE = -1


class Sharded(Prepared):
    """Every micro-batch reduces its gradients, since keeping them whole would take the memory that sharding saves."""

    # As under DDP, an evaluation uses rank 0's batch-norm statistics, which are those of an export.
    broadcast_buffers = True

    def __init__(self, model: nn.Module, mode: Mode, course: Course) -> None:
        super().__init__()
        self.module = model
        # Set during an evaluation. It tells the other ranks that a unit is about to be gathered.
        self._announce: Callable[[nn.Module], None] | None = None
        self._course = course
        # What autograd sees in the place of the shards, by name. FSDP keeps these objects, and frees their memory.
        self._gathered: dict[str, torch.Tensor] = {}
        self._followed: set[str] = set()
        self._owned = {unit: units.own_parameters(unit) for unit in dtensors.fsdp_units(model)}
        for number, unit in enumerate(self._owned):
            unit.register_forward_pre_hook(self._before_gathering, prepend=True)
            unit.register_forward_pre_hook(functools.partial(self._after_gathering, number))
            unit.register_forward_hook(self._after_unit)
        if hasattr(model, "generate"):  # which may call a part of the model, and not the model
            register_fsdp_forward_method(model, "generate")
            vars(self)["generate"] = self._generate
        self.ddpjob_mode, self.training = mode, model.training

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        if not torch.is_grad_enabled():  # or `parameters()` would give the root's gathered ones
            dtensors.reshard(self.module)
        return output

    def gathered_parameters(self) -> list[torch.Tensor]:
        return list(self._gathered.values())

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Takes whole tensors too, as `load_weights` gives them."""
        live = {**self.state_dict(), **self.module.state_dict()}
        return super().load_state_dict(dtensors.placed_like(live, dict(state_dict)), *arguments, **options)

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        model: Any = self.module
        if self._announce is not None and hasattr(model, "generation_config"):
            options.setdefault("synced_gpus", False)  # its collectives would cross those of `evaluating`
        self._before_gathering(model)
        try:
            return model.generate(*arguments, **options)
        finally:
            dtensors.reshard(model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_gathering(self, unit: nn.Module, *_: object) -> None:
        if self._announce is not None and any(dtensors.is_dtensor(getattr(*each)) for each in self._owned[unit]):
            self._announce(unit)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_gathering(self, number: int, unit: nn.Module, *_: object) -> None:
        if self._announce is None:
            self._course.note_call(number)
        for index, (owner, attribute) in enumerate(self._owned[unit]):
            parameter = self._gathered[name := f"{number}.{index}"] = getattr(owner, attribute)
            if parameter.requires_grad and name not in self._followed:
                self._followed.add(name)
                parameter.register_post_accumulate_grad_hook(functools.partial(self._course.note_gradient, name))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_unit(self, unit: Any, *_: object) -> None:
        if self._announce is not None:
            unit.reshard()


@contextlib.contextmanager
def evaluating(models: Sequence[Any], group: Group) -> Iterator[None]:
    """Lets the ranks call the models different numbers of times, and take different ways through them. Collective.

    A unit is gathered from all ranks. So each rank announces the one that it needs next, and all gather the highest of
    those. A unit has a higher number than the units around it, which that rank holds gathered meanwhile.
    """
    numbers = {
        unit: number for number, unit in enumerate(each for model in models for each in dtensors.fsdp_units(model))
    }
    by_number = list(numbers)

    def serve_others(own: int) -> None:
        while True:
            dist.all_reduce(highest := torch.tensor(own, device=group.device), dist.ReduceOp.MAX)
            if int(highest) == own:
                return
            by_number[highest].unshard()
            by_number[highest].reshard()

    for model in models:
        dtensors.reshard(model)
        model._announce = lambda unit: serve_others(numbers[unit])
    try:
        yield
    except GeneratorExit:  # a `break`
        serve_others(_DONE)
        raise
    else:
        serve_others(_DONE)
    finally:
        for model in models:
            model._announce = None
