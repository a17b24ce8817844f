"""`run.backward(loss, weight=n)`: makes a step's gradient that of the mean over all its tokens, on all ranks.

The step's total is known only at its last micro-batch. So the gradients are kept as a mean over the tokens so far, and
are scaled down as more come. That keeps them in the range that fp16's loss scale was chosen for.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.session.group import Group

Weight = float | torch.Tensor


def checked(weight: Any) -> Weight:
    """A number, or a tensor on a GPU, which is not read since that would wait for the device."""
    if isinstance(weight, torch.Tensor) and weight.numel() == 1:
        if not weight.is_cpu:
            return weight.detach().reshape(())
        weight = weight.item()
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        shown = f"a tensor of shape {list(weight.shape)}" if isinstance(weight, torch.Tensor) else repr(weight)
        raise Error(
            f"run.backward got weight={shown}. Give the one number, 0 or more, that the loss is a mean over, as in "
            "weight=(labels != -100).sum()."
        )
    return float(weight)


class Weighting:
    def __init__(self, group: Group, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._group = group
        self._parameters = parameters
        # This rank's weights in this step, and what its gradients are divided by now.
        self._sums: tuple[torch.Tensor, torch.Tensor] | None = None
        # Of earlier steps, where a script accumulates by hand as well. They must not be scaled.
        self._set_aside: list[tuple[torch.Tensor, torch.Tensor]] = []

    def begin_step(self, has_old_gradients: bool) -> None:
        """Of a step with several micro-batches."""
        for parameter in self._parameters() if has_old_gradients else ():
            if parameter.grad is not None:
                self._set_aside.append((parameter, parameter.grad.clone()))
                parameter.grad = None

    def end_step(self) -> None:
        self._sums = None
        while self._set_aside:
            parameter, old = self._set_aside.pop()
            parameter.grad = old if parameter.grad is None else parameter.grad.add_(old)

    def factor(self, weight: Weight, averages: bool) -> torch.Tensor:
        """For this micro-batch's loss. Collective if DDP `averages` the gradients in its backward pass."""
        device = self._group.device
        if isinstance(weight, torch.Tensor):
            own = weight.to(device, torch.float64)
        else:
            own = torch.full((), weight, dtype=torch.float64, device=device)
        total = own if self._sums is None else own + self._sums[0]
        divisor = total.clone()
        if averages and self._group.size > 1:
            dist.all_reduce(divisor)
            divisor /= self._group.size
        if self._sums is not None:
            shrink = _ratio(self._sums[1], divisor)
            for parameter in self._parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(shrink)
        self._sums = total, divisor
        return _ratio(own, divisor)

    def mute_if_empty(self, weight: Weight, gathered: list[torch.Tensor]) -> list[Any]:
        """Returns hooks. A mean over no tokens is NaN, and so are its gradients, even after a factor of 0."""
        if not isinstance(weight, torch.Tensor) and weight:
            return []
        is_empty = weight == 0 if isinstance(weight, torch.Tensor) else torch.tensor(True)
        hook = functools.partial(_muted, is_empty)
        return [each.register_hook(hook) for each in gathered or self._parameters() if each.requires_grad]


def _ratio(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return torch.where(whole > 0, part / whole, 0)


def _muted(is_empty: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    if not gradient.is_sparse:
        return torch.where(is_empty, 0, gradient)
    values = torch.where(is_empty, 0, gradient._values())
    return torch.sparse_coo_tensor(gradient._indices(), values, gradient.shape, check_invariants=False)
