"""Tracks which of a model's frozen parameters still equal their file on the volume, so that snapshots can omit them.

`requires_grad=False` promises nothing: a script may still change such a parameter. So each snapshot checks them first.
One that has changed is from then on stored like any other.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ddpjob.state import layout, weights
from ddpjob.state.checksums import Glance, checksum, glance
from ddpjob.state.references import Reference
from ddpjob.storage.manifest import FileRecord

# Less than this is not worth a checkpoint that depends on another file.
_MIN_BYTES = 2**20


@dataclass
class History:
    """What a run has learnt about a model's frozen parameters. It is stored with the model."""

    changed: list[str] = field(default_factory=list)
    # The latest look was at samples only.
    is_sampled: bool = False
    # The run has resumed from such a state.
    resumed_sampled: bool = False
    # The script makes edits that a sample misses, so every look reads all values.
    is_wary: bool = False


class FrozenPart:
    def __init__(self, model: torch.nn.Module) -> None:
        self.history = History()
        # By key in the state dict. All are in one file.
        self.references: dict[str, Reference] = {}
        # When this process has last renewed the file's time.
        self.renewed_at: float | None = None
        self.was_refused = False
        self._model = model
        self._glances: dict[str, Glance] = {}

    @property
    def file(self) -> FileRecord | None:
        return next((each.file for each in self.references.values()), None)

    def set_aside(self, put: Callable[[layout.Tensors], FileRecord]) -> None:
        """Gives `put` the parameters that are frozen now and have never changed, if they are large enough."""
        changed = set(self.history.changed)
        frozen = {key: each for key, each in self._frozen().items() if key not in changed}
        names = {id(each): key for key, each in reversed(frozen.items())}
        tensors = {key: each for key, each in frozen.items() if names[id(each)] == key}
        if not _is_large(tensors):
            return
        file = put(tensors)
        references = {name: Reference(file, name, checksum(each)) for name, each in tensors.items()}
        self.references = {key: references[names[id(each)]] for key, each in frozen.items()}
        self._glances = {key: glance(each) for key, each in frozen.items()}
        self.history.is_sampled = False

    def look(self, thorough: bool) -> bool:
        """Drops the references that no longer hold. True if a sample would have missed one of the changes."""
        history, missed = self.history, False
        frozen, thorough = self._frozen() if self.references else {}, thorough or history.is_wary
        glance_at, checksum_of = functools.cache(glance), functools.cache(checksum)  # tied weights are read once
        for key, reference in list(self.references.items()):
            if key in frozen:
                now = glance_at(frozen[key])
                seems_same, self._glances[key] = now == self._glances.get(key), now
                if (seems_same and not thorough) or checksum_of(frozen[key]) == reference.checksum:
                    continue
                missed |= seems_same
            del self.references[key]
            history.changed.append(key)
        if not _is_large({each.name: frozen[key] for key, each in self.references.items()}):
            self.references = {}
        history.is_sampled = bool(self.references) and not thorough
        history.is_wary |= missed
        return missed

    def equal_to(self, references: dict[str, Reference]) -> dict[str, torch.Tensor]:
        """The live tensors that have the values which `references` stand for."""
        live = self._parameters() if references else {}
        known = references.keys() & live.keys()
        return {key: live[key] for key in known if checksum(live[key]) == references[key].checksum}

    def resume(self, references: dict[str, Reference], history: History, loaded: set[str]) -> None:
        """The model has its stored state again. Loading may have cast the tensors of `loaded` to another type."""
        self.references, self.history, self.renewed_at = references, history, None
        history.resumed_sampled |= history.is_sampled
        equal = (references.keys() - loaded) | self.equal_to({key: references[key] for key in loaded}).keys()
        self._glances = {key: glance(each) for key, each in self._parameters().items() if key in equal}

    def _parameters(self) -> dict[str, torch.Tensor]:
        # By their type, since `isinstance` also accepts tensors that only wrap others, such as quantized ones.
        return {
            key: each
            for key, each in weights.own_state(self._model).items()
            if issubclass(type(each), torch.nn.Parameter) and layout.can_hold(each) and not each.is_meta
        }

    def _frozen(self) -> dict[str, torch.Tensor]:
        return {key: each for key, each in self._parameters().items() if not each.requires_grad and each.numel()}


def _is_large(tensors: layout.Tensors) -> bool:
    return sum(each.nbytes for each in tensors.values()) >= _MIN_BYTES
