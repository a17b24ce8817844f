"""Saves the script's place in its guarded loops, as a part of each rank's state.

With it goes what no `state_dict` has: gradients that are still needed, and flags such as `training` and
`requires_grad`.
"""

from typing import Any, TypedDict

import torch

from ddpjob.frontends.guard.loops import Loop, StoredLoop
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.rewind.gradients import Gradients
from ddpjob.session.session import Session


class StoredPlace(TypedDict):
    # From the outermost to the one that has the safe point.
    loops: list[StoredLoop]
    # Of the loaders that have fed training, before the first loop.
    lengths: dict[str, int | None]
    # What torch was seeded with, when `protect` was called.
    seed: str
    inexact: str | None
    gradients: list[dict[int, Any]]
    # One character for each module, parameter and DDP wrapper.
    training: str
    requires_grad: str
    syncs_buffers: str


class Place:
    def __init__(self, session: Session, protected: Protected, gradients: Gradients) -> None:
        self.loops: list[Loop] = []
        self.lengths: dict[str, int | None] = {}
        self.seed = str(torch.initial_seed())
        self._session = session
        self._protected = protected
        self._gradients = gradients

    def state_dict(self) -> StoredPlace:
        protected = self._protected
        return StoredPlace(
            loops=[loop.stored() for loop in self.loops],
            lengths=self.lengths,
            seed=self.seed,
            inexact=self._session.inexact,
            gradients=self._gradients.read(),
            training=_flags(protected.modules(), "training"),
            requires_grad=_flags(protected.parameters(), "requires_grad"),
            syncs_buffers=_flags(protected.wrappers, "require_forward_param_sync"),
        )

    def load_state_dict(self, state: StoredPlace) -> None:
        protected = self._protected
        _set_flags(protected.modules(), "training", state["training"])
        _set_flags(protected.parameters(), "requires_grad", state["requires_grad"])
        _set_flags(protected.wrappers, "require_forward_param_sync", state["syncs_buffers"])
        self._gradients.write(state["gradients"])


def _flags(items: list[Any], name: str) -> str:
    return "".join("01"[bool(getattr(item, name))] for item in items)


def _set_flags(items: list[Any], name: str, flags: str) -> None:
    for item, flag in zip(items, flags, strict=True) if len(items) == len(flags) else ():
        setattr(item, name, flag == "1")
