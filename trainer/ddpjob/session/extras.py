"""Saves what a resume needs to know about models and optimizers, and what their `state_dict`s leave out.

That is the settings which the optimizers began with, and what the script has rearranged since: parameter groups that it
has added, and layers that it has frozen or thawed.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ddpjob.session.retuning import FreshScheduler, Tuning
from ddpjob.state import schedules, weights
from ddpjob.state.groups import Groups
from ddpjob.state.keys import Key, Kind
from ddpjob.state.reducers import Reducers
from ddpjob.state.thawing import Thawing

_LOST_PARAMETER = (
    "an optimizer has got a parameter that is in none of the run's models, so a restarted script cannot load its "
    "state. Make that parameter a part of a model at the start, and freeze it with requires_grad_(False)"
)


class Extras:
    """Equal on all ranks. Each part has `state_dict`, which is None while there is nothing to store."""

    def __init__(
        self, workers: int, is_restart: bool, log: logging.Logger | None, admit: Callable[[str], None]
    ) -> None:
        """Only one rank has a `log`."""
        # Those that an optimizer may get, and that are in no tracked module.
        self.more_parameters: dict[str, torch.Tensor] = {}
        self.reducers: list[Reducers] = []
        self._workers = workers
        self._is_restart = is_restart
        self._log = log
        self._admit = admit
        self._modules: dict[Key, torch.nn.Module] = {}
        self._groups: dict[str, Groups] = {}
        self._tunings: dict[str, Tuning] = {}
        self._thawings: dict[str, Thawing] = {}
        self._schedulers: list[FreshScheduler] = []
        self._has_trained = False

    def add(self, key: Key, item: Any) -> None:
        """Before the object gets its stored state."""
        if isinstance(item, torch.nn.Module):
            self._modules[key] = item
        elif key.kind is Kind.OPTIMIZER:
            self._groups[f"groups of {key}"] = Groups(item, self._parameters)
            tuning = Tuning(item, self._workers)
            tuning.fresh["may_be_derived"] = self._rates_have_moved()
            self._tunings[f"settings of {key}"] = tuning
            for scheduler in self._schedulers:
                self._pair(tuning, scheduler)
        elif schedules.is_scheduler(item):
            self.add_scheduler(item)

    def add_scheduler(self, scheduler: Any) -> None:
        self._schedulers.append(fresh := FreshScheduler(scheduler))
        for tuning in self._tunings.values():
            self._pair(tuning, fresh)

    def follow_thawing(self, model: torch.nn.Module) -> None:
        self._thawings[f"requires_grad {len(self._thawings)}"] = Thawing(model)

    def begin_loop(self) -> None:
        """A resume has loaded the optimizers and schedulers for the last time, so new settings can take effect."""
        self._has_trained = True
        for tuning in self._tunings.values():
            tuning.apply(self._log, self._is_restart)
        for thawing in self._thawings.values():
            thawing.begin_loop()

    def end_of_passes(self) -> None:
        """No forward pass waits for its backward pass any more, so DDP may let go of what has been frozen."""
        for each in self.reducers:
            each.is_mid_step = False

    def state_dict(self) -> dict[str, Any]:
        if any(groups.has_strangers for groups in self._groups.values()):
            self._admit(_LOST_PARAMETER)
        states = {name: part.state_dict() for name, part in {**self._groups, **self._late_parts()}.items()}
        return {name: state for name, state in states.items() if state is not None}

    def can_load(self, key: Key, stored: Mapping[str, Any]) -> bool:
        """Whether an optimizer may get its state before the loop. Its schedulers must have seen its fresh settings."""
        name = f"settings of {key}"
        lacks_scheduler = name in stored and len(stored[name]["schedulers"]) > self._tunings[name].scheduler_count
        return f"groups of {key}" not in stored and not lacks_scheduler

    def restore_groups(self, stored: Mapping[str, Any]) -> None:
        """Before the optimizers are loaded."""
        _load(self._groups, stored)

    def restore(self, stored: Mapping[str, Any]) -> None:
        """After the objects are loaded. Collective."""
        _load(self._late_parts(), stored)

    def _late_parts(self) -> dict[str, Any]:
        return {**self._tunings, **self._thawings, **{f"reducer {n}": each for n, each in enumerate(self.reducers)}}

    def _pair(self, tuning: Tuning, fresh: FreshScheduler) -> None:
        if _innermost(fresh.scheduler.optimizer) is _innermost(tuning.optimizer):
            tuning.fresh["may_be_derived"] |= self._rates_have_moved()
            tuning.add_scheduler(fresh)

    def _rates_have_moved(self) -> bool:
        return self._has_trained and any(tuning.has_moved for tuning in self._tunings.values())

    def _parameters(self) -> dict[str, torch.Tensor]:
        own = ((key, weights.own_parameters(module)) for key, module in self._modules.items())
        return self.more_parameters | {f"{key} {name}": each for key, held in own for name, each in held.items()}


def _load(parts: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        if name in stored:
            part.load_state_dict(stored[name])


def _innermost(optimizer: Any) -> Any:
    """Accelerate wraps an optimizer, and its scheduler may hold either."""
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    return inner if isinstance(inner, Optimizer) else optimizer
