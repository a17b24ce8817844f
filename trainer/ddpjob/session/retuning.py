"""Lets a resumed run take on settings that the user has changed, such as a new learning rate or a longer schedule.

Loading a stored optimizer overwrites the script's settings. Its stored values cannot show whether the user has changed
anything, because the schedule has moved them since the start. So we also store what the script started with, and
compare that with what it starts with now.
"""

import copy
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, TypedDict

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ddpjob.errors import Error
from ddpjob.state import schedules
from ddpjob.state.schedules import Settings

# The optimizer's state has other tensors, or they mean something else.
_SHAPE_THE_STATE = ("amsgrad", "centered")
# A new learning rate moves these along.
_FOLLOW_THE_RATE = ("initial_lr", "base_lrs")


class StoredScheduler(TypedDict):
    settings: Settings
    functions: Settings
    # The optimizer's, just after the scheduler was made.
    groups: list[Settings]


class Start(TypedDict):
    groups: list[Settings]
    schedulers: list[StoredScheduler]
    workers: int
    # Some were made between two loops, when training had moved the rates from which a script may compute them.
    may_be_derived: bool


class FreshScheduler:
    """A scheduler, and what it was before it got its stored state."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        state = scheduler.state_dict()
        self.state = copy.deepcopy(state) if schedules.can_replay(scheduler) else {}
        self.stored = StoredScheduler(
            settings=schedules.of_scheduler(state),
            functions=schedules.of_functions(scheduler),
            groups=schedules.of_groups(scheduler.optimizer),
        )


class Change(NamedTuple):
    # A group's index, a scheduler, or None for what a scheduler's function reads.
    owner: Any
    name: str
    was: Any
    now: Any

    def __str__(self) -> str:
        place = f" in group {self.owner}" if isinstance(self.owner, int) and self.owner else ""
        if self.owner is None:
            place = " in the schedule's function"
        elif not isinstance(self.owner, int):
            place = f" of {type(self.owner).__name__}"
        return f"{self.name}{place} from {self.was} to {self.now}"


class Tuning:
    """The settings of one optimizer and its schedulers."""

    def __init__(self, optimizer: Optimizer, workers: int) -> None:
        self.optimizer = optimizer
        self.fresh = Start(groups=schedules.of_groups(optimizer), schedulers=[], workers=workers, may_be_derived=False)
        # What the stored state began with, until `apply` has dealt with it.
        self._first: Start | None = None
        self._kept: Start | None = None
        self._schedulers: list[Any] = []
        self._fresh_states: list[dict[str, Any]] = []

    @property
    def has_moved(self) -> bool:
        return _rates(schedules.of_groups(self.optimizer)) != _rates(self.fresh["groups"])

    @property
    def scheduler_count(self) -> int:
        return len(self._schedulers)

    def add_scheduler(self, fresh: FreshScheduler) -> None:
        self._schedulers.append(fresh.scheduler)
        self._fresh_states.append(fresh.state)
        self.fresh["schedulers"].append(fresh.stored)

    def state_dict(self) -> Start:
        return self._kept or self.fresh

    def load_state_dict(self, state: Start) -> None:
        self._first = state

    def apply(self, log: logging.Logger | None, is_restart: bool) -> None:
        """When the optimizer and its schedulers have their stored state. `is_restart` is for a job's later attempts."""
        first, self._first = self._first, None
        self._check_functions()
        if first is None:
            return
        self.fresh["may_be_derived"] |= first["may_be_derived"]
        if not (changes := list(self._changes_since(first))):
            return
        name, listed = type(self.optimizer).__name__, ", ".join(map(str, changes))
        ratio = self.fresh["workers"] / first["workers"]
        if any(each.name.endswith("last_epoch") for each in changes):  # the script has resumed them by itself
            self._kept = first
        elif first["may_be_derived"]:
            self._kept = first
            if log and not is_restart:
                log.warning(
                    "%s keeps its stored settings, though the script now changes %s. It sets them between two loops, "
                    "where it may compute them from a state that a resume does not have",
                    *(name, listed),
                )
        elif ratio != 1 and (is_restart or all(_follows(each.was, each.now, ratio) for each in changes)):
            self._kept = first
            if log and not is_restart:
                log.info(
                    "%s keeps its stored settings: the change of %s seems to come from the number of workers. To "
                    "change them, resume with %d worker(s)",
                    *(name, listed, first["workers"]),
                )
        else:
            self._take(changes, first)
            rates = ", ".join(f"{rate:.6g}" for rate in _rates(schedules.of_groups(self.optimizer)) if rate is not None)
            if log:
                log.info("the script has changed %s. %s carries on with the learning rate %s", listed, name, rates)

    def _changes_since(self, first: Start) -> Iterator[Change]:
        groups = _with_schedules(first), _with_schedules(self.fresh)
        for index, (was, now) in enumerate(zip(*groups, strict=False)):
            yield from _differences(index, was, now)
        for scheduler, before, fresh in zip(
            self._schedulers, first["schedulers"], self.fresh["schedulers"], strict=False
        ):
            yield from _differences(scheduler, before["settings"], fresh["settings"])
            if before["functions"].keys() == fresh["functions"].keys():
                yield from _differences(None, before["functions"], fresh["functions"])

    def _take(self, changes: list[Change], first: Start) -> None:
        stored = schedules.of_groups(self.optimizer)
        for change in changes:
            adds_state = (
                change.name == "momentum" and not change.was and isinstance(self.optimizer, torch.optim.RMSprop)
            )
            if change.name in _SHAPE_THE_STATE or adds_state:
                self._refuse(change, "the optimizer's stored state does not fit the new value")
        if self._replay(changes, first, stored):
            return
        for change in changes:
            if isinstance(change.owner, int):
                self._change_group(change, stored[change.owner])
            elif change.owner is not None:
                self._change_scheduler(change)

    def _replay(self, changes: list[Change], first: Start, stored: list[Settings]) -> bool:
        """Runs the new schedule up to the stored step, if the old one explains the stored rates."""
        if len(self._schedulers) != 1 or len(first["schedulers"]) != 1 or not schedules.can_replay(self._schedulers[0]):
            return False
        scheduler, was, now = self._schedulers[0], first["schedulers"][0], self.fresh["schedulers"][0]
        if not len(stored) == len(was["groups"]) == len(now["groups"]):
            return False
        steps, state = schedules.steps_of(scheduler), copy.deepcopy(scheduler.state_dict())
        if all(each.owner is not None for each in changes):  # else the old function is gone
            old_state = _as_it_was(self._fresh_states[0], now["settings"], was["settings"])
            try:
                schedules.replay(scheduler, old_state, was["groups"], steps)
                replayed = schedules.of_groups(self.optimizer)
            except (ValueError, LookupError, ArithmeticError):
                replayed = []
            if not _are_close(_rates(replayed), _rates(stored)):
                schedules.replay(scheduler, state, stored, steps)
                return False
        # What the script itself has set since, such as a weight decay, stays.
        changed = {(each.owner, each.name) for each in changes if isinstance(each.owner, int)}
        start = [
            {
                name: value if name in ("lr", "initial_lr") or (index, name) in changed else group.get(name, value)
                for name, value in fresh.items()
            }
            for index, (group, fresh) in enumerate(zip(stored, now["groups"], strict=True))
        ]
        try:
            schedules.replay(scheduler, self._fresh_states[0], start, steps)
        except (ValueError, LookupError, ArithmeticError):
            self._refuse(changes[-1], f"the new schedule does not reach its step {steps}, which the run has reached")
        if steps > getattr(scheduler, "total_steps", steps):
            self._refuse(changes[-1], f"the new schedule does not reach its step {steps}, which the run has reached")
        return True

    def _change_group(self, change: Change, stored: Settings) -> None:
        group = self.optimizer.param_groups[change.owner]
        if change.name != "lr":
            is_schedules = change.name not in self.optimizer.defaults and change.name.endswith(("_lr", "_momentum"))
            if stored.get(change.name) != change.was or (is_schedules and self._schedulers):
                self._refuse(change, "the script or a schedule has moved that value since")
            schedules.put(group, change.name, change.now)
            return
        if not change.was or change.now is None:
            self._refuse(change, "the stored rate cannot be scaled from that")

        def scaled(rate: Any) -> Any:
            return change.now if rate == change.was else rate * (change.now / change.was)

        for name in stored.keys() & {"lr", "initial_lr"}:
            schedules.put(group, name, scaled(stored[name]))
        for scheduler in self._schedulers:
            for each in (scheduler, *getattr(scheduler, "_schedulers", ())):
                for name in ("base_lrs", "_last_lr"):
                    if len(rates := list(getattr(each, name, ()))) > change.owner:
                        rates[change.owner] = scaled(rates[change.owner])
                        setattr(each, name, rates)

    def _change_scheduler(self, change: Change) -> None:
        scheduler = change.owner
        if schedules.can_replay(scheduler):
            self._refuse(change, "the stored rate does not follow from that scheduler's steps alone")
        state = scheduler.state_dict()
        is_direction = isinstance(scheduler, ReduceLROnPlateau) and change.name in ("mode", "mode_worse", "best")
        if is_direction or change.name not in state or schedules.of_scheduler(state).get(change.name) != change.was:
            self._refuse(change, "what the scheduler has learnt since does not fit the new value")
        schedules.put(state, change.name, change.now)
        scheduler.load_state_dict(state)

    def _check_functions(self) -> None:
        groups = len(self.optimizer.param_groups)
        for scheduler in self._schedulers:
            if len(getattr(scheduler, "lr_lambdas", range(groups))) < groups == len(scheduler.base_lrs):
                raise Error(
                    f"the script has added a function to its {type(scheduler).__name__} during the run, and no "
                    "checkpoint can hold a function. Give the optimizer all its groups at the start: it passes over "
                    "parameters while they are frozen."
                )

    def _refuse(self, change: Change, why: str) -> NoReturn:
        raise Error(
            f"the script has changed {change} since this run began, and {why}. Set it back to {change.was}, or use "
            "another output folder, with checkpoint.initFrom if you want to start from the stored weights."
        )


def _with_schedules(start: Start) -> list[Settings]:
    """The groups as the script has given them: a scheduler puts its own settings there, and moves the rate."""
    last = start["schedulers"][-1]["groups"] if start["schedulers"] else start["groups"]
    groups = [{**later, **group} for group, later in zip(start["groups"], last, strict=False)]
    return [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in groups]


def _differences(owner: Any, was: Settings, now: Settings) -> Iterator[Change]:
    for name in was:
        if name in now and was[name] != now[name] and not name.endswith(_FOLLOW_THE_RATE):
            yield Change(owner, name, was[name], now[name])


def _as_it_was(fresh_state: dict[str, Any], now: Settings, was: Settings) -> dict[str, Any]:
    state = copy.deepcopy(fresh_state)
    for path in (path for path in was if path in now and was[path] != now[path]):
        *parents, name = path.split(".")
        owner: Any = state
        for part in parents:
            owner = owner[int(part) if part.isdecimal() else part]
        owner[name] = type(owner[name])(was[path]) if isinstance(owner[name], dict | tuple) else was[path]
    return state


def _follows(was: Any, now: Any, ratio: float) -> bool:
    """As a rate does that is scaled by the workers or their root, or a count of steps that is divided by them."""
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return all(each == other or _follows(each, other, ratio) for each, other in zip(was, now, strict=True))
    if type(was) not in (int, float) or type(now) not in (int, float):
        return False
    is_scaled = any(math.isclose(was * factor, now, rel_tol=1e-6) for factor in (ratio, math.sqrt(ratio)))
    is_count = min(was, now) >= 1 and (now - was) * (ratio - 1) < 0
    return is_scaled or (is_count and math.isclose(was / ratio, now, rel_tol=0.2, abs_tol=1))


def _rates(groups: list[Settings]) -> list[Any]:
    return [group.get("lr") for group in groups]


def _are_close(first: list[Any], second: list[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(*pair, rel_tol=1e-6, abs_tol=1e-15) for pair in pairs)
