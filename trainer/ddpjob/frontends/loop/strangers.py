"""Finds optimizers and schedulers that step but were never given to `run.prepare`.

Their state is not saved, so a resume would silently reset them. This module raises an error or warns instead.
"""

import gc
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpjob.errors import Error
from ddpjob.session.session import Session
from ddpjob.state import schedules
from ddpjob.state.weights import parameters_of

# How far below a prepared or registered object we look for what its `state_dict` answers for.
_DEPTH = 4
_FIX = "Make it before the loop and give it to run.prepare."


class Strangers:
    def __init__(self, session: Session, optimizers: list[Optimizer]) -> None:
        """`optimizers` is the live list of the prepared ones."""
        self._session = session
        self._optimizers = optimizers
        self._pid = os.getpid()
        self._first_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._has_admitted = False
        # Each with its counters, as they were when it was found.
        self._schedulers: list[tuple[Any, object]] = []
        self._searched_loop: int | None = None
        self._rates: list[object] = []
        self._new_rates = 0

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        """One that lives within a step, and fits a probe or an attack of its own, leaves nothing behind."""
        session, name = self._session, type(optimizer).__name__
        if not session.is_in_loop or os.getpid() != self._pid or self._is_saved(optimizer):
            return
        if self._first_steps.setdefault(optimizer, session.cursor.step) != session.cursor.step:
            raise Error(f"the optimizer {name} steps and was not prepared, so a resume would lose its state. {_FIX}")
        models = (each for each in session.registry.objects.values() if isinstance(each, torch.nn.Module))
        saved = {id(parameter) for model in models for parameter in model.parameters()}
        if not self._has_admitted and any(id(each) in saved for each in parameters_of(optimizer)):
            self._has_admitted = True
            session.admit(
                f"the optimizer {name}, which was not prepared, loses its state on a resume. Give it to run.prepare"
            )

    def check_schedulers(self) -> None:
        """In every step. A search is slow, so it is made in a loop's first step, and ever more rarely after that."""
        if not self._session.is_in_loop:
            return
        for scheduler, counters in self._schedulers:
            is_driving = isinstance(scheduler, LRScheduler) or self._new_rates
            if is_driving and _counters_of(scheduler) != counters and not self._is_saved(scheduler):
                raise Error(
                    f"the scheduler {type(scheduler).__name__} steps and was not prepared, so a resume would start "
                    f"its schedule again. {_FIX}"
                )
        rates: list[object] = [_identity(group.get("lr")) for each in self._optimizers for group in each.param_groups]
        if self._searched_loop != self._session.cursor.loop:
            self._searched_loop, self._new_rates = self._session.cursor.loop, 0
            self._search()
        elif rates != self._rates:
            self._new_rates += 1
            if self._new_rates.bit_count() == 1 and not self._has_prepared_scheduler():  # one was made in the loop
                self._search()
        self._rates = rates

    def _search(self) -> None:
        if not self._optimizers:
            return
        holders = gc.get_referrers(*self._optimizers)
        if attributes := [each for each in holders if type(each) is dict and "optimizer" in each]:
            holders += gc.get_referrers(*attributes)
        found = {id(each): each for each in holders if schedules.is_scheduler(each) and not self._is_saved(each)}
        self._schedulers = [(each, _counters_of(each)) for each in found.values() if each.optimizer in self._optimizers]

    def _has_prepared_scheduler(self) -> bool:
        return any(map(schedules.is_scheduler, self._session.registry.objects.values()))

    def _is_saved(self, item: Any) -> bool:
        registry = self._session.registry
        saved = [*registry.objects.values(), *registry.own.values()]
        if isinstance(item, Optimizer) and any(each.state is item.state for each in self._optimizers):
            return True
        roots = (each for each in saved if not isinstance(each, torch.nn.Module))
        return any(part is item for root in roots for part in _parts_of(root, _DEPTH))


def _parts_of(item: Any, depth: int) -> Iterator[Any]:
    yield item
    if isinstance(item, list | tuple | dict):
        inner = list(item.values() if isinstance(item, dict) else item)
    elif hasattr(type(item), "state_dict") and not isinstance(item, torch.nn.Module):
        # A scheduler's `state_dict` leaves its optimizer out.
        left_out = ("optimizer",) if isinstance(item, LRScheduler) else ("state", "param_groups")
        inner = [each for name, each in getattr(item, "__dict__", {}).items() if name not in left_out]
    else:
        return
    for each in inner if depth else ():
        yield from _parts_of(each, depth - 1)


def _counters_of(scheduler: Any) -> object:
    held = [scheduler, *getattr(scheduler, "_schedulers", ())]
    return [[value for value in vars(each).values() if type(value) in (int, float)] for each in held]


def _identity(rate: object) -> object:
    """Of a rate, without reading one that is on a GPU."""
    return (id(rate), rate._version) if isinstance(rate, torch.Tensor) else rate
