"""The wrapper that `prepare` puts around a sharded model."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddpjob.frontends.loop.fsdp import units
from ddpjob.frontends.loop.models import Mode, Prepared
from ddpjob.session.group import Group
from ddpjob.state import dtensors

_DONE = -1


class Sharded(Prepared):
    """Every micro-batch reduces its gradients, since keeping them whole would take the memory that sharding saves."""

    def __init__(self, model: nn.Module, mode: Mode) -> None:
        super().__init__()
        self.module = model
        # What autograd sees in the place of each unit's shards. FSDP keeps these objects, and frees their memory.
        self._gathered: dict[int, list[torch.Tensor]] = {}
        for unit in units.sharded_in(model):
            unit.register_forward_pre_hook(self._note_gathered)
        self.ddpjob_mode, self.training = mode, model.training

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        if not torch.is_grad_enabled():  # or `parameters()` would give the root's gathered ones
            dtensors.reshard(self.module)
        return output

    def gathered_parameters(self) -> list[torch.Tensor]:
        return [each for unit in self._gathered.values() for each in unit]

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Takes whole tensors too, as `load_weights` gives them."""
        live = {**self.state_dict(), **self.module.state_dict()}
        return super().load_state_dict(dtensors.placed_like(live, dict(state_dict)), *arguments, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_gathered(self, unit: nn.Module, _: object) -> None:
        if id(unit) not in self._gathered:
            self._gathered[id(unit)] = [each for each in unit.parameters() if not dtensors.is_dtensor(each)]


@contextlib.contextmanager
def evaluating(models: Sequence[nn.Module], group: Group) -> Iterator[None]:
    """Lets the ranks run the models different numbers of times. Collective.

    A unit is gathered from all ranks. So each call of one is announced, and a rank that is done goes on giving its
    shards until all are.
    """
    sharded = [unit for model in models for unit in units.sharded_in(model)]

    def agree_on(number: int) -> int:
        announced = torch.tensor(number, device=group.device)
        dist.all_reduce(announced, dist.ReduceOp.MAX)
        return int(announced)

    def give_shards() -> None:
        while (number := agree_on(_DONE)) != _DONE:
            sharded[number].unshard()
            sharded[number].reshard()

    def before(number: int, *_: object) -> None:
        agree_on(number)

    def after(unit: Any, *_: object) -> None:
        unit.reshard()

    with contextlib.ExitStack() as hooks:
        for number, unit in enumerate(sharded):
            unit.reshard()
            hooks.enter_context(unit.register_forward_pre_hook(functools.partial(before, number), prepend=True))
            hooks.enter_context(unit.register_forward_hook(after))
        try:
            yield
        except GeneratorExit:
            give_shards()
            raise
        give_shards()
