"""Reads the settings of optimizers and schedulers as plain values, and can replay a schedule from its start.

`session/retuning.py` uses both to apply the settings that a user has changed before a resume.
"""

import copy
import functools
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Settings = dict[str, Any]

# They choose a kernel, often by the device, or are no settings at all.
_NO_SETTINGS = frozenset(["params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"])
_PROGRESS = frozenset(["_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial"])
_MAX_DEPTH = 6


def is_scheduler(item: object) -> bool:
    """Of torch or of another library."""
    has_methods = all(callable(getattr(type(item), name, None)) for name in ("step", "state_dict", "load_state_dict"))
    is_candidate = has_methods and not issubclass(type(item), Optimizer | torch.nn.Module)
    return is_candidate and hasattr(getattr(item, "optimizer", None), "param_groups")


def of_groups(optimizer: Optimizer) -> list[Settings]:
    return [_plain_items(group) for group in optimizer.param_groups]


def of_scheduler(state: Any) -> Settings:
    """By dotted path, since a scheduler may hold others."""
    found: Settings = {}
    for name, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(value, list | tuple) and any(isinstance(each, dict) for each in value):
            for index, inner in enumerate(value):
                found |= {f"{name}.{index}.{key}": each for key, each in of_scheduler(inner or {}).items()}
        elif name not in _PROGRESS and name != "lr_lambdas":
            found |= _plain_items({name: value})
    return found


def of_functions(scheduler: Any) -> Settings:
    """The numbers that a LambdaLR's functions read. No `state_dict` has them, and calling one may have effects."""
    found = (
        (name, value)
        for each in (scheduler, *getattr(scheduler, "_schedulers", ()))
        for function in getattr(each, "lr_lambdas", ())
        for name, value in _read_by(function)
    )
    return {name: value for name, value in found if type(value) in (int, float)}


def can_replay(scheduler: Any) -> bool:
    """Its course follows from the number of its steps alone."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def steps_of(scheduler: Any) -> int:
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else steps_of(scheduler._schedulers[0])


def replay(scheduler: Any, state: Mapping[str, Any], groups: list[Settings], steps: int) -> None:
    """`state` and `groups` are those of a scheduler that has just been made."""
    scheduler.load_state_dict(copy.deepcopy(state))
    for group, settings in zip(scheduler.optimizer.param_groups, groups, strict=True):
        for name, value in settings.items():
            put(group, name, value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps - steps_of(scheduler)):
            scheduler.step()


def put(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group.get(name), torch.Tensor):
        group[name] = torch.full_like(group[name], value)
    else:
        group[name] = tuple(value) if isinstance(group.get(name), tuple) else value


def _plain_items(mapping: Mapping[str, Any]) -> Settings:
    found = {name: _plain(value, _MAX_DEPTH) for name, value in mapping.items() if name not in _NO_SETTINGS}
    return {name: value for name, value in found.items() if type(name) is str and value is not NotImplemented}


def _plain(value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Real):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return number if number == number else NotImplemented  # NaN would always differ
    if isinstance(value, torch.Tensor) and not value.dim():
        return _plain(value.item(), depth)
    if hasattr(type(value), "elements"):  # the Counter of MultiStepLR's milestones
        value = sorted(value.elements())
    if not depth or not isinstance(value, list | tuple):
        return NotImplemented
    items = [_plain(each, depth - 1) for each in value]
    return NotImplemented if any(each is NotImplemented for each in items) else items


def _read_by(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        yield from ((f"argument {index}", each) for index, each in enumerate(function.args, 1))
        function = function.func
    if (code := getattr(function, "__code__", None)) is None:
        return
    read = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    read |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            read[name] = cell.cell_contents
        except ValueError:  # the script sets it later
            continue
    yield from read.items()
    for name, owner in read.items():  # as in `args.steps` or `config["steps"]`
        held = owner if type(owner) is dict else getattr(owner, "__dict__", {})
        yield from ((f"{name}.{key}", held[key]) for key in (*code.co_names, *code.co_consts) if key in held)
    yield from ((f"constant {index}", each) for index, each in enumerate(_numbers_in(code.co_consts), 1))


def _numbers_in(constants: tuple[Any, ...]) -> list[Any]:
    return [each for each in constants if type(each) in (int, float)]
