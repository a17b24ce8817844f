"""Takes notes of the script's small state, and puts them back during a resume.

A note is a copy, at one moment, of the random generators, the loaders' state, the small protected objects and a loop's
variables. A resume runs some code a second time, such as a shuffle or the lines above an inner loop. With the note put
back, that code sees what it saw the first time.
"""

from typing import Any, TypedDict

from ddpjob.frontends.guard import variables
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.loaders import Loaders
from ddpjob.session.session import Session
from ddpjob.state import randomness


class Note(TypedDict):
    step: int
    random: dict[str, str]
    loaders: dict[str, Any]
    objects: dict[str, Any]
    # Only after a loop's fetch, and at its end.
    variables: variables.StoredVariables | None


class Notes:
    def __init__(self, protected: Protected, loaders: Loaders, session: Session) -> None:
        # That of the last note that was put back.
        self.step = session.cursor.step
        # Both False for a rank that has joined since, and has seeds of its own.
        self.restores_random = self.restores_processes = True
        self._holders = protected.holders
        self._loaders = loaders
        self._protected = protected
        self._session = session

    def take(self, of_loop: variables.StoredVariables | None = None) -> Note:
        copies = {key: holder.copy_if_small(values.SMALL_BYTES) for key, holder in self._holders.items()}
        objects = {key: copy for key, copy in copies.items() if copy is not None}
        step, loaders = self._session.cursor.step, self._loaders.read()
        return Note(step=step, random=randomness.read(), loaders=loaders, objects=objects, variables=of_loop)

    def put_back(self, note: Note | None) -> None:
        if note is None:
            return
        self.step = note["step"]
        for key in note["objects"].keys() & self._holders.keys():
            self._holders[key].load_state_dict(note["objects"][key])
        has_other_size = self._session.stored_workers != self._session.group.size
        if note["variables"] and (lost := variables.put_back(note["variables"], self._protected, has_other_size)):
            self._session.admit(
                f"the resume at step {self._session.cursor.step} could not restore {', '.join(lost)}. Pass such "
                "objects to ddpjob.protect, or keep them in a dict that you pass, and change them in place"
            )
        self._loaders.write(note["loaders"], self.restores_random, self.restores_processes)
        if self.restores_random:
            randomness.write(note["random"])
