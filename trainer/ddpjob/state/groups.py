"""Saves which parameters an optimizer has in which group, once the script has changed that during training.

An optimizer's `state_dict` only numbers its parameters. A restarted script's optimizer lacks the groups that were added
later, and so could not load that state.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from ddpjob.state.weights import parameters_of

Name = TypeVar("Name", bound=Hashable)


def read(optimizer: Optimizer, parameters: Mapping[Name, torch.Tensor], unknown: Name) -> list[list[Name]]:
    names = {id(each): name for name, each in parameters.items()}
    return [[names.get(id(each), unknown) for each in group["params"]] for group in optimizer.param_groups]


def write(optimizer: Optimizer, parameters: Mapping[Name, torch.Tensor], groups: Sequence[Sequence[Name]]) -> None:
    """Before the optimizer is loaded, which fills in the groups' settings. Does nothing if a name is unknown."""
    if not all(name in parameters for group in groups for name in group):
        return
    wanted = [[parameters[name] for name in group] for group in groups]
    if _ids(wanted) != _ids([group["params"] for group in optimizer.param_groups]):
        optimizer.param_groups[:] = [{"params": group} for group in wanted]


class Groups:
    """Stores an optimizer's groups once they are no longer those that the script starts with."""

    def __init__(self, optimizer: Optimizer, named: Callable[[], dict[str, torch.Tensor]]) -> None:
        """`named` gives the parameters of the run's objects."""
        self._optimizer = optimizer
        self._named = named
        self._first = [list(group["params"]) for group in optimizer.param_groups]

    @property
    def has_strangers(self) -> bool:
        """It has got a parameter that a restarted script could not find."""
        return any("" in group for group in self.state_dict() or ())

    def state_dict(self) -> list[list[str]] | None:
        if _ids(self._first) == _ids([group["params"] for group in self._optimizer.param_groups]):
            return None
        return read(self._optimizer, self._parameters(), "")

    def load_state_dict(self, groups: list[list[str]]) -> None:
        had = set(map(id, parameters_of(self._optimizer)))
        write(self._optimizer, self._parameters(), groups)
        if added := set(map(id, parameters_of(self._optimizer))) - had:
            _allow_adding_again(self._optimizer, added)

    def _parameters(self) -> dict[str, torch.Tensor]:
        first = (each for group in self._first for each in group)
        return {f"at the start {index}": each for index, each in enumerate(first)} | self._named()


def _allow_adding_again(optimizer: Optimizer, restored: set[int]) -> None:
    """The code that has added these parameters may run again, and torch refuses a parameter in two groups."""
    add = optimizer.add_param_group

    def add_param_group(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        given = [given] if isinstance(given, torch.Tensor) else list(given)
        ids = [id(each[1] if isinstance(each, tuple) else each) for each in given]  # with or without their names
        present = restored.intersection(ids, map(id, parameters_of(optimizer)))
        restored.difference_update(ids)
        if not present or len(present) < len(given):
            add({**param_group, "params": [each for each, key in zip(given, ids, strict=True) if key not in present]})

    vars(optimizer)["add_param_group"] = add_param_group


def _ids(groups: Sequence[Sequence[torch.Tensor]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]
