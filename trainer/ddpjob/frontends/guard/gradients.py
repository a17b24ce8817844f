"""Gradients that outlive a safe point, as when one of two optimizers is in the middle of an accumulation.

Most scripts have gradients at a safe point, and clear them before the next backward pass. Saving those would double a
snapshot. So a hook finds out whether the next backward pass adds to them, and only then are they saved.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ddpjob.frontends.guard.objects import parameters_of

_FIRST_PROBES = 16
# Up to this size they are saved while it is not known yet whether they are needed.
_SMALL_BYTES = 2**24


@dataclass
class _Habit:
    """What the script does with an optimizer's gradients after one kind of safe point."""

    probes: int = 0
    # None until a probe has answered. Once True, it stays so.
    carries_over: bool | None = None
    # While a probe waits.
    parameter: torch.Tensor | None = None
    hook: Any = None

    def probe(self, parameter: torch.Tensor) -> None:
        if self.parameter is None and not self.carries_over:
            self.probes += 1
            self.parameter, self.hook = parameter, parameter.register_hook(self.note_use)

    def note_use(self, _: object = None) -> None:
        """A backward pass is about to add to the gradient, or the optimizer has stepped with it."""
        if self.parameter is not None:
            self.carries_over = self.carries_over or _is_nonzero(self.parameter.grad)
            self.parameter = None
            self.hook.remove()


class Gradients:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._habits: dict[tuple[int, bool, str], _Habit] = collections.defaultdict(_Habit)
        # By optimizer, at the current safe point.
        self._current: list[_Habit] = []

    def at_safe_point(self, site: str, stepped: set[int], saves: bool) -> bool:
        """`stepped` has the ids of the optimizers that have just stepped. False if a save should wait for a probe."""
        self._current = [self._habits[id(each), id(each) in stepped, site] for each in self._optimizers]
        unknown_bytes = 0
        for optimizer, habit in zip(self._optimizers, self._current, strict=True):
            if saves or habit.probes < _FIRST_PROBES:
                having = [each for each in parameters_of(optimizer) if each.grad is not None and each.requires_grad]
                habit.probes += not having
                if having:
                    is_new = not habit.probes
                    habit.probe(having[-1])
                    unknown_bytes += is_new * sum(each.nbytes for each in having)
        return unknown_bytes <= _SMALL_BYTES

    def after_step(self, optimizer: Optimizer) -> None:
        for each, habit in zip(self._optimizers, self._current, strict=False):
            if each is optimizer:
                habit.note_use()

    def at_loop_end(self, stepped: set[int]) -> None:
        """The gradients that a loop leaves behind fare as those between its steps did."""
        if not self._current:
            self._current = [_Habit() for _ in self._optimizers]
        for index, optimizer in enumerate(self._optimizers):
            if id(optimizer) not in stepped:
                self._current[index] = _Habit()

    def read(self) -> list[dict[int, torch.Tensor | None]]:
        """None stands for zeros: an optimizer steps a parameter that has those, and skips one with no gradient."""
        return [
            {
                index: each.grad if habit.carries_over is not False and _is_nonzero(each.grad) else None
                for index, each in enumerate(parameters_of(optimizer))
                if each.grad is not None
            }
            for optimizer, habit in zip(self._optimizers, self._current, strict=True)
        ]

    def write(self, state: list[dict[int, torch.Tensor | None]]) -> None:
        for optimizer, gradients in zip(self._optimizers, state, strict=True):
            for index, parameter in enumerate(parameters_of(optimizer)):
                stored = gradients.get(index)
                if stored is not None and stored.is_sparse:
                    parameter.grad = stored.to(parameter.device)
                elif index not in gradients:
                    parameter.grad = None
                else:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros if stored is None else zeros.copy_(stored)


def _is_nonzero(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool((gradient._values() if gradient.is_sparse else gradient).any())
