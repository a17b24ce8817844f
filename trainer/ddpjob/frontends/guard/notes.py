"""A note is the small state at one moment. A resume puts it back, so that code which runs again sees what it saw."""

from typing import Any, TypedDict

from ddpjob.frontends.guard.loaders import Loaders
from ddpjob.frontends.guard.objects import Protected
from ddpjob.state import randomness
from ddpjob.state.cursor import Cursor

# A larger object, such as a moving average of the weights, is restored only where the training carries on.
_SMALL_BYTES = 2**20


class Note(TypedDict):
    step: int
    random: dict[str, str]
    loaders: dict[str, Any]
    objects: dict[str, Any]


class Notes:
    def __init__(self, protected: Protected, loaders: Loaders, cursor: Cursor) -> None:
        # That of the last note that was put back.
        self.step = cursor.step
        # Both False for a rank that has joined since, and has seeds of its own.
        self.restores_random = self.restores_processes = True
        self._holders = protected.holders
        self._loaders = loaders
        self._cursor = cursor

    def take(self) -> Note:
        copies = {key: holder.copy_if_small(_SMALL_BYTES) for key, holder in self._holders.items()}
        objects = {key: copy for key, copy in copies.items() if copy is not None}
        return Note(step=self._cursor.step, random=randomness.read(), loaders=self._loaders.read(), objects=objects)

    def put_back(self, note: Note | None) -> None:
        if note is None:
            return
        self.step = note["step"]
        for key in note["objects"].keys() & self._holders.keys():
            self._holders[key].load_state_dict(note["objects"][key])
        self._loaders.write(note["loaders"], self.restores_random, self.restores_processes)
        if self.restores_random:
            randomness.write(note["random"])
