"""Saves what a prepared loader's sampler and dataset remember, and gives it back on a resume.

Either may keep state in its attributes from one epoch to the next, such as a counter or a random generator.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from ddpjob.frontends.loop.data.fetch import fetching_parts
from ddpjob.frontends.loop.data.order import sampler_of
from ddpjob.frontends.loop.data.sources import IndexedSource
from ddpjob.frontends.loop.data.streams import StreamSource
from ddpjob.frontends.rewind import data_state
from ddpjob.frontends.rewind.data_state import Changes, DataState, Digest
from ddpjob.session.group import Group
from ddpjob.state import randomness

_Digests = dict[str, dict[str, Digest]]


class Memory:
    """A resume starts from the note of the epoch's top, and goes through three moments again:

    the start of the pass, when the code above the loop has run, its opening, when the order is drawn, and the save.
    """

    def __init__(self, loader: DataLoader[Any], source: IndexedSource | StreamSource, group: Group) -> None:
        self._source, self._group = source, group
        self._sides = {
            "order": DataState({"sampler": sampler_of(loader)}, data_state.ORDER_BYTES, [loader.dataset]),
            "samples": DataState(fetching_parts(loader), data_state.SAMPLES_BYTES),
        }
        self._at_top: _Digests = {}
        self._at_start: _Digests = {}
        self._opened: _Digests = {}
        self._start: dict[str, Any] = {}

    def set_baseline(self) -> None:
        for side in self._sides.values():
            side.set_baseline()

    def generators(self) -> list[Any]:
        found = [each.value for side in self._sides.values() for each in side.attributes().values()]
        return list(filter(randomness.is_generator, found))

    def note(self) -> dict[str, Any]:
        """Empty if nothing has changed."""
        self._at_top = self._digests()
        changes: dict[str, Any] = {name: side.changes() for name, side in self._sides.items()}
        changes["processes"] = self._source.processes and self._source.processes.states()
        return {name: each for name, each in changes.items() if each}

    def put_back(self, note: dict[str, Any]) -> None:
        for name, side in self._sides.items():
            side.put(note.get(name, {}))
        if self._source.processes is not None:
            self._source.processes.set_states(note.get("processes", {}))
        self._at_top = self._digests()

    def note_start(self) -> None:
        self._at_start, self._start = self._digests(), {}
        for name, side in self._sides.items():
            now = self._at_start[name]
            if now != side.baseline:
                above = side.changes(self._at_top.get(name))
                # What began empty and was filled by fetching is a cache.
                paths = [path for path in side.changed() if path in above or not side.began_empty(path)]
                self._start[name] = {"contents": {path: now[path].content for path in paths}, "above": above}

    def note_opening(self) -> None:
        self._opened = self._digests()

    def place(self) -> dict[str, Any]:
        """Of this rank, at a save in the pass."""
        since = {"order": self._opened.get("order"), "samples": self._at_start.get("samples")}
        later = {name: changes for name, side in self._sides.items() if (changes := side.changes(since[name]))}
        found = {"start": self._start, "later": later, "replays": self._source.replays}
        return {name: each for name, each in found.items() if each}

    def return_to_start(self, place: dict[str, Any], admit: Callable[[str], None]) -> None:
        """Collective. The code above the loop has seen later weights this time, and may have set other values."""
        self._source.replays |= place.get("replays", False)
        for name, start in place.get("start", {}).items():
            side, now = self._sides[name], self._sides[name].digests()
            ours = [path for path, was in start["contents"].items() if path not in now or now[path].content != was]
            differing = self._group.exchange(ours)[0]
            known: Changes = {} if self._source.sharded else start["above"]
            side.put({path: known[path] for path in differing if path in known})
            if lost := [path for path in differing if path not in known]:
                admit(_lost(lost))

    def return_to_save(self, place: dict[str, Any], admit: Callable[[str], None]) -> None:
        """Gives back what the loop's body had changed. What fetching changes is right already, by the replay."""
        for name, changes in place.get("later", {}).items():
            side = self._sides[name]
            replayed = side.changed(self._at_start[name]) if name == "samples" else {}
            missing = {path: each for path, each in changes.items() if path not in replayed}
            if not self._source.sharded or self._group.is_main:
                side.put(missing)
            if missing and self._source.sharded and self._group.size > 1 and (name == "order" or self._source.replays):
                admit(_lost(list(missing)))

    def _digests(self) -> _Digests:
        return {name: side.digests() for name, side in self._sides.items()}


def _lost(paths: list[str]) -> str:
    return (
        f"the resume could not restore {', '.join(paths[:3])} of the training loader. Set it above the inner loop in "
        "every epoch, from the epoch's number alone"
    )
