"""Restores the order in which DDP sums gradients, which decides the last bits of a sum over three or more ranks.

DDP all-reduces gradients in groups that it calls buckets. After its first step it rebuilds them, in the order in which
the gradients became ready. A resumed run has a new DDP model, whose first step would therefore round differently. So we
note that order, and after a resume we show it to DDP in one backward pass of zeros.
"""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjob.state import weights
from ddpjob.state.thawing import trainable_as

STATIC_GRAPH = "DDP with static_graph=True sums in another order in the first steps after a resume"


def matters_for(ddp: DistributedDataParallel) -> bool:
    """A sum of two is the same in any order, and a model that looks for unused parameters keeps its first buckets."""
    return ddp.process_group.size() > 2 and (ddp.static_graph or not ddp.find_unused_parameters)


class BucketOrder:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        # DDP gets another one when the script freezes or thaws weights.
        self._reducer_id = id(ddp.reducer)
        self._parameters = {
            name: parameter
            for name, parameter in weights.own_parameters(ddp.module).items()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        }
        # By name, in the order of their arrival: whether the gradient is sparse.
        self._order: dict[str, bool] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, name))
            for name, parameter in self._parameters.items()
        ]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"order": {} if self._hooks else self._order}
        if self._ddp.gradient_as_bucket_view:
            # DDP divides a gradient that is in its bucket already, and multiplies a new one. That rounds differently.
            state["in_buckets"] = [name for name, each in self._parameters.items() if each.grad is not None]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Collective."""
        if not self._hooks or state["order"].keys() != self._parameters.keys():
            return
        if id(reducer := self._ddp.reducer) != self._reducer_id:
            return
        self._order.clear()
        reducer._rebuild_buckets()  # from a backward pass that the script has made already, if it has
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        held = {name: parameter.grad for name, parameter in self._parameters.items()}
        with trainable_as(list(self._parameters.values()), [True] * len(held)):
            for name, is_sparse in state["order"].items():
                parameter = self._parameters[name]
                parameter.grad = None
                zeros = torch.zeros_like(parameter)
                parameter.backward(zeros.to_sparse(1) if is_sparse else zeros)
        for name, gradient in held.items():
            if gradient is not None or name not in state.get("in_buckets", ()):
                self._parameters[name].grad = gradient

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, name: str, parameter: torch.Tensor) -> None:
        self._order.setdefault(name, parameter.grad is not None and parameter.grad.is_sparse)
        if len(self._order) == len(self._parameters):
            self.stop()
