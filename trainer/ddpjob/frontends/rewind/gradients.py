"""Saves the gradients that a script still needs after a step, as when one of two optimizers is still accumulating.

Most scripts have gradients when the state is saved, but clear them before the next backward pass. Saving those would
double the size of a snapshot. So a hook finds out whether the next backward pass adds to them, and once that is known,
they are saved only if it does.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ddpjob.state import dtensors
from ddpjob.state.weights import parameters_of

_FIRST_PROBES = 16
# Up to this size they are saved until the first probes have all answered.
_SMALL_BYTES = 2**24


class _Probe:
    """Waits for the next use of an optimizer's gradients, and tells whether any of them is still there by then."""

    def __init__(self, parameters: list[torch.Tensor], on_use: Callable[[], None]) -> None:
        self._gradients = [
            (each, weakref.ref(each.grad), each.grad._version) for each in parameters if each.grad is not None
        ]
        self._hooked = parameters[-1]
        self._hook = self._hooked.register_hook(lambda _: on_use())

    def finish(self, has_stepped: bool) -> bool:
        self._hook.remove()
        if has_stepped and dtensors.is_dtensor(self._hooked):
            # FSDP calls no hook on a shard. It adds to a gradient in place, so only a new one was cleared before.
            return any(each.grad is not None and each.grad is was() for each, was, _ in self._gradients)
        untouched = (each.grad for each, was, version in self._gradients if _is_untouched(each.grad, was(), version))
        return _is_nonzero(self._hooked.grad) or any(map(_is_nonzero, untouched))


class _Habit:
    """What the script does with an optimizer's gradients after one kind of safe point."""

    def __init__(self) -> None:
        self.looks = 0
        # None until a probe has answered. Once True, it stays so.
        self.carries_over: bool | None = None
        self.size = 0
        self._probe: _Probe | None = None

    @property
    def may_carry_over(self) -> bool:
        return self.carries_over is not False or (self.looks <= _FIRST_PROBES and self.size <= _SMALL_BYTES)

    @property
    def is_probing(self) -> bool:
        return self._probe is not None

    def look(self, optimizer: Optimizer) -> None:
        self.looks += 1
        having = [each for each in parameters_of(optimizer) if each.grad is not None and each.requires_grad]
        self.size = sum(each.nbytes for each in having)  # not by their values, on which the ranks may disagree
        while having and not _is_nonzero(having[-1].grad):
            having.pop()
        if having and self._probe is None and not self.carries_over:
            self._probe = _Probe(having, self.note_use)

    def note_use(self, has_stepped: bool = False) -> None:
        """A backward pass is about to add to a gradient, or the optimizer has stepped."""
        probe, self._probe = self._probe, None
        if probe is not None:
            self.carries_over = probe.finish(has_stepped)


class Gradients:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._habits: dict[tuple[int, bool, str], _Habit] = collections.defaultdict(_Habit)
        # By optimizer, at the current safe point.
        self._current: list[_Habit] = []
        # What `_current` was chosen by, and whether one of them still probes.
        self._last_point: tuple[str, set[int]] | None = None
        self._is_looking = True

    def at_safe_point(self, site: str, stepped: set[int], saves: bool) -> bool:
        """`stepped` has the ids of the optimizers that have just stepped. False if a save should wait for a probe."""
        if (site, stepped) != self._last_point:
            self._last_point = site, set(stepped)
            self._current = [self._habits[id(each), id(each) in stepped, site] for each in self._optimizers]
        elif not saves and not self._is_looking:  # the usual step
            return True
        may_save = True
        for optimizer, habit in zip(self._optimizers, self._current, strict=True):
            if saves or habit.looks <= _FIRST_PROBES:
                habit.look(optimizer)
                may_save &= habit.looks > 1 or habit.size <= _SMALL_BYTES
        self._is_looking = any(habit.looks <= _FIRST_PROBES or habit.is_probing for habit in self._current)
        return may_save

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._is_looking:
            return
        for each, habit in zip(self._optimizers, self._current, strict=False):
            if each is optimizer:
                habit.note_use(has_stepped=True)

    def at_loop_end(self, stepped: set[int]) -> None:
        """The gradients that a loop leaves behind fare as those between its steps did."""
        self._last_point = None
        if not self._current:
            self._current = [_Habit() for _ in self._optimizers]
        for index, optimizer in enumerate(self._optimizers):
            if id(optimizer) not in stepped:
                self._current[index] = _Habit()

    def read(self) -> list[dict[int, Any]]:
        """None stands for zeros: an optimizer steps a parameter that has those, and skips one with no gradient."""
        return [
            {
                index: _as_stored(each.grad) if habit.may_carry_over and _is_nonzero(each.grad) else None
                for index, each in enumerate(parameters_of(optimizer))
                if each.grad is not None
            }
            for optimizer, habit in zip(self._optimizers, self._current, strict=True)
        ]

    def write(self, state: list[dict[int, Any]]) -> None:
        for optimizer, gradients in zip(self._optimizers, state, strict=True):
            for index, parameter in enumerate(parameters_of(optimizer)):
                stored = gradients.get(index)
                if isinstance(stored, list) or (stored is not None and dtensors.is_dtensor(parameter)):
                    parameter.grad = _shard_for(parameter, stored)
                elif stored is not None and stored.is_sparse:
                    parameter.grad = stored.to(parameter.device)
                elif index not in gradients:
                    parameter.grad = None
                else:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros if stored is None else zeros.copy_(stored)


def _as_stored(gradient: torch.Tensor) -> Any:
    return [dtensors.describe(gradient), dtensors.local(gradient)] if dtensors.is_dtensor(gradient) else gradient


def _shard_for(parameter: torch.Tensor, stored: Any) -> torch.Tensor:
    """Zeros on another mesh, where the resume says anyway that the result may differ."""
    if not isinstance(stored, list):
        return dtensors.take_part(torch.zeros_like(parameter), stored)
    with contextlib.suppress(ValueError):
        return dtensors.rebuild(stored[0], stored[1], [parameter])
    return torch.zeros_like(parameter)


def _is_untouched(gradient: torch.Tensor | None, was: torch.Tensor | None, version: int) -> bool:
    return gradient is not None and gradient is was and gradient._version == version


def _is_nonzero(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool((gradient._values() if gradient.is_sparse else dtensors.local(gradient)).any())
