"""A seat is the shared memory in which one Hogwild process keeps its counters and its own state.

The seat outlives the process. So the supervisor, which starts the processes, can put that state into a checkpoint, and
a restarted process carries on from it.
"""

import time
from dataclasses import dataclass

from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, Stamp, State, newest
from ddpjob.wire.counters import Counters


@dataclass(frozen=True)
class SaveRequest:
    """From a process to its supervisor."""

    name: str | None


class Seat:
    def __init__(self, index: int) -> None:
        self.index = index
        self.counters = Counters()
        self._slots = [Slot.create(), Slot.create()]

    def store(self, state: bytes | memoryview) -> None:
        """The other slot stays whole meanwhile."""
        last = newest(self._slots)
        slot = self._slots[last is self._slots[0]]
        slot.clear()
        slot.write(state, HEADER_BYTES)
        stamp = Stamp(last.label.stamp.step + 1 if last else 0, 0, time.time())
        slot.publish(Label(stamp, {"state": (HEADER_BYTES, len(state))}), State.WHOLE, commit_step=False)

    def load(self) -> bytes:
        """Empty if nothing was stored. The process may be storing, so a copy counts only if its label has stayed."""
        while True:
            try:
                if (slot := newest(self._slots)) is None:
                    return b""
                label = slot.label
                state = b"".join(bytes(chunk) for chunk in slot.contents()["state"])
                if slot.state is State.WHOLE and slot.label == label:
                    return state
            except ValueError:  # a label was read while it was written
                pass
