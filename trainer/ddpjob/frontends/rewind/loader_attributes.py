"""Saves and restores the attributes that change in the sampler and the dataset of a script's own `DataLoader`."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ddpjob.frontends.rewind import data_state, values
from ddpjob.frontends.rewind.data_state import Changes, DataState, Digest

_SETTING_BYTES = 2**12
# By the id of a sampler or a dataset, which may outlive a loader that the script makes in each epoch.
_BASELINES: dict[int, dict[str, Digest]] = {}


class LoaderAttributes:
    def __init__(self, loader: Any) -> None:
        dataset, batching = loader.dataset, getattr(loader, "batch_sampler", None)
        sampler = getattr(batching, "sampler", getattr(loader, "sampler", None))
        self._samples = _state_of(dataset, data_state.SAMPLES_BYTES)
        self._states = {
            "dataset": self._samples,
            "sampler": _state_of(sampler, data_state.ORDER_BYTES, dataset),
            "batch sampler": _state_of(batching, data_state.ORDER_BYTES, dataset, sampler),
        }
        # Persistent processes keep the dataset as it was at their start, whatever the script sets later.
        self._forked: dict[str, tuple[Digest, Any]] = {}
        self._to_fork: Changes | None = None

    def read(self) -> dict[str, Any]:
        # As text, since a note is taken apart item by item. The generators are in the note already.
        changes = {name: _without_generators(state.changes()) for name, state in self._states.items()}
        if self._forked:
            now = self._samples.digests()
            changes["forked"] = {path: kept for path, (was, kept) in self._forked.items() if now.get(path) != was}
        changes["forked"] = {**changes.get("forked", {}), **(self._to_fork or {})}
        return {name: data_state.as_text(each) for name, each in changes.items() if each}

    def write(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._states.keys():
            self._states[name].put(data_state.from_text(state[name]))
        if "forked" in state:
            self._to_fork = data_state.from_text(state["forked"])

    @contextlib.contextmanager
    def as_first_forked(self) -> Iterator[None]:
        """Around the start of persistent processes."""
        held = [
            (each.owner, each.name, each.value)
            for path, each in self._samples.attributes().items()
            if each.owner is not None and path in (self._to_fork or {})
        ]
        self._samples.put(self._to_fork or {})
        for path, each in self._samples.attributes().items():
            if each.owner is not None and each.name and (copy := values.copy_of(each.value, _SETTING_BYTES)):
                self._forked[path] = data_state.digest(each.value), ["new", copy]
        try:
            yield
        finally:
            for owner, name, value in held:
                owner[name] = value


def _without_generators(changes: Changes) -> Changes:
    return {path: change for path, change in changes.items() if change[0] != "generator"}


def _state_of(part: object, most_bytes: int, *apart_from: object) -> DataState:
    state = DataState({"": part}, most_bytes, apart_from)
    state.set_baseline()
    with contextlib.suppress(TypeError):  # a list allows no weak reference, and has no attributes either
        if id(part) not in _BASELINES:
            weakref.finalize(part, _BASELINES.pop, id(part), None).atexit = False
        state.baseline = _BASELINES.setdefault(id(part), state.baseline)
    return state
