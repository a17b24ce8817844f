"""Saves an object separately for each rank, once the ranks' replicas of it have turned out to differ.

Normally a replicated object is stored only once. `session/replicas.py` finds the differences.
"""

from typing import Any

import torch

from ddpjob.state import weights
from ddpjob.state.keys import Key, Kind


def apart_key(key: Key) -> Key:
    """The key of the object `key` in a rank's part."""
    return Key(Kind.APART, str(key))


class TrainedWeights:
    """What differs in a model. Its frozen weights are stored once, and its buffers are per rank anyway."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        # A weight that is frozen later still differs.
        self._names: set[str] = set()

    def state_dict(self) -> dict[str, torch.Tensor]:
        parameters = weights.own_parameters(self._model)
        self._names.update(name for name, each in parameters.items() if each.requires_grad)
        return {name: each.detach() for name, each in parameters.items() if name in self._names}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = weights.own_parameters(self._model)
        self._names.update(state)
        for name, stored in state.items():
            parameters[name].copy_(stored)
