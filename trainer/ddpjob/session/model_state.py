"""Loads a stored state into a model.

A stored state keeps large frozen weights in a file of their own. They are read only where they differ from those that
the restarted script has just built or loaded.
"""

import functools

import torch

from ddpjob.session.stored import Stored
from ddpjob.state import weights
from ddpjob.state.frozen import FrozenPart, History
from ddpjob.state.keys import Key
from ddpjob.state.references import references_in


def restore(model: torch.nn.Module, frozen: FrozenPart, stored: Stored, key: Key) -> None:
    """Collective."""
    state = stored.state_of(key, borrow=True)
    references = references_in(state)
    equal = frozen.equal_to(references)
    differing = set(references.keys() - equal.keys())
    if references:
        differing = differing.union(*stored.group.exchange(differing))
    fetch = functools.cache(functools.partial(stored.tensor, borrow=True))  # tied weights travel once
    for name, each in references.items():
        state[name] = fetch(each.file.frozen_name, each.name) if name in differing else equal[name].detach()
    weights.load_into(model, state, stored.origin)
    frozen.resume(references, History(**stored.objects[key].frozen), differing)
