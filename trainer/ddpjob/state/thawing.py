"""Saves which parameters a script has frozen or thawed during training, and sets them so again on a resume.

The code that did it, say at the start of one epoch, may not run again in the resumed script.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ddpjob.state import weights


class Thawing:
    """What the script sets before its loops is left to the script, so that an edit of it takes effect on a resume."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._at_loop_start: dict[str, bool] = {}
        self._changed: set[str] = set()

    def begin_loop(self) -> None:
        self._note_changes()
        self._at_loop_start = {name: each.requires_grad for name, each in weights.own_parameters(self._model).items()}

    def state_dict(self) -> dict[str, tuple[bool, bool]] | None:
        """Whether each is trained, and whether it has a gradient: an optimizer steps a frozen one that has zeros."""
        parameters = self._note_changes()
        changed = {name: each for name, each in parameters.items() if name in self._changed}
        return {name: (each.requires_grad, each.grad is not None) for name, each in changed.items()} or None

    def load_state_dict(self, state: dict[str, tuple[bool, bool]]) -> None:
        self._changed.update(state)
        for name, parameter in weights.own_parameters(self._model).items():
            if name in state:
                parameter.requires_grad, has_gradient = state[name]
                if has_gradient and not parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)

    def _note_changes(self) -> dict[str, torch.nn.Parameter]:
        parameters, before = weights.own_parameters(self._model), self._at_loop_start
        self._changed.update(name for name, each in parameters.items() if before.get(name) is (not each.requires_grad))
        return parameters


@contextlib.contextmanager
def trainable_as(parameters: Sequence[torch.Tensor], flags: Sequence[bool]) -> Iterator[None]:
    before = [each.requires_grad for each in parameters]
    for parameter, flag in zip(parameters, flags, strict=True):
        parameter.requires_grad_(flag)
    try:
        yield
    finally:
        for parameter, flag in zip(parameters, before, strict=True):
            parameter.requires_grad_(flag)
