"""Holds the model and the optimizers of one `train()` or `fit()`, and saves what their `state_dict`s leave out.

Examples are which parameters are frozen, and which optimizer group each is in. A callback may change both.
"""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddpjob.errors import Error
from ddpjob.state import dtensors, groups, trees, weights, zero
from ddpjob.state.shards import pieces
from ddpjob.state.weights import parameters_of


class StoredTrained(TypedDict):
    # One character for each parameter.
    requires_grad: str
    # By optimizer and group, each parameter's place in `Trained.parameters`.
    groups: list[list[list[int]]]
    # Parameters that an optimizer trains and the model does not hold, such as those of a loss function.
    loose: list[torch.Tensor]
    syncs_buffers: bool


class Trained:
    def __init__(self, model: torch.nn.Module, wrapper: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """`wrapper` is what the framework calls, and may be the model itself."""
        self.model = weights.unwrap(model)
        self.ddp = next((each for each in wrapper.modules() if isinstance(each, DistributedDataParallel)), None)
        self.optimizers = list(optimizers)
        dtensors.reshard(self.model)
        self.is_sharded = pieces.is_sharded([self.model, *optimizers])
        # After an evaluation, FSDP leaves gathered parameters in the place of these.
        self._shards = list(self.model.parameters()) if self.is_sharded else []
        self._ids = set(map(id, (*self.model.modules(), *self.model.parameters(), *self.model.buffers())))
        self._loose = [each for one in optimizers for each in parameters_of(one) if id(each) not in self._ids]
        self._ids.update(map(id, (*wrapper.modules(), *optimizers, *map(zero.inner, optimizers), *self._loose)))
        self._first_shapes = self._shapes()
        # An optimizer such as SAM or Lookahead shares these with the one that it wraps.
        self._shared = [
            (outer, inner, name)
            for outer in optimizers
            for inner in vars(outer).values()
            for name in ("param_groups", "state")
            if issubclass(type(inner), Optimizer) and getattr(inner, name) is getattr(outer, name)
        ]

    def covers(self, item: object) -> bool:
        is_wrapper = issubclass(type(item), Optimizer) and id(vars(item).get("optimizer")) in self._ids
        return id(item) in self._ids or is_wrapper

    def parameters(self) -> list[torch.Tensor]:
        return [*(self._shards or self.model.parameters()), *self._loose]

    def tensors(self) -> list[torch.Tensor]:
        return [*self.parameters(), *self.model.buffers()]

    def why_unsavable(self) -> str | None:
        """Ask after a step, when the optimizers have their state."""
        if sharded := weights.older_sharding([*self.model.modules(), *self.parameters()]):
            return f"ddpjob cannot save the sharded state of a {sharded}"
        if any(map(dtensors.is_dtensor, self._loose)):
            return "an optimizer trains a sharded parameter that the model does not hold"
        if any(map(torch.nn.parameter.is_lazy, self.tensors())):
            return "the model has a lazy module that has not been called yet. Call it once before training"
        try:
            items: list[torch.nn.Module | Optimizer] = [self.model, *self.optimizers]
            for item in items:
                trees.split(zero.state_dict(item), "", {}, type(item).__name__)
        except Error as error:
            return str(error).partition(". ")[0]
        return None

    def reshaped(self) -> str | None:
        """The first tensor that has come, gone or changed its shape. A restarted script's model would not fit."""
        return min((name for name, _ in self._first_shapes ^ self._shapes()), default=None)

    def share_again(self) -> None:
        """After the optimizers have been loaded, which gives each its own groups and state."""
        for outer, inner, name in self._shared:
            if getattr(inner, name) is not getattr(outer, name):
                setattr(inner, name, getattr(outer, name))

    def read(self) -> StoredTrained:
        parameters = self.parameters()
        return StoredTrained(
            requires_grad="".join("01"[each.requires_grad] for each in parameters),
            groups=[groups.read(optimizer, dict(enumerate(parameters)), -1) for optimizer in self.optimizers],
            loose=self._loose,
            syncs_buffers=self.ddp is None or self.ddp.require_forward_param_sync,
        )

    @torch.no_grad()
    def write(self, state: StoredTrained) -> None:
        """Before the optimizers are loaded. A callback may have thawed layers, and added them as groups."""
        parameters = self.parameters()
        if len(parameters) != len(state["requires_grad"]):
            return  # loading the model names the difference
        for parameter, flag in zip(parameters, state["requires_grad"], strict=True):
            parameter.requires_grad_(flag == "1")
        for parameter, stored in zip(self._loose, state["loose"], strict=False):
            parameter.copy_(stored)
        for optimizer, places in zip(self.optimizers, state["groups"], strict=False):
            groups.write(optimizer, dict(enumerate(parameters)), places)
        if self.ddp is not None:
            self.ddp.require_forward_param_sync = state["syncs_buffers"]

    def _shapes(self) -> set[tuple[str, torch.Size]]:
        state = weights.own_state(self.model)
        return {
            (name, each.shape)
            for name, each in state.items()
            if isinstance(each, torch.Tensor) and not torch.nn.parameter.is_lazy(each)
        }
