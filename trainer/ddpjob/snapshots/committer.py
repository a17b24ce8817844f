"""Commits snapshots: a background thread writes them from their slots in memory to the volume, as checkpoints.

A slot is pinned to ask for its commit, and stays pinned until that has ended. The thread runs in the agent. Under plain
`python` or torchrun there is no agent, so it runs in the worker.
"""

import collections
import threading
from collections.abc import Callable, Sequence

from ddpjob.snapshots.slots import Slot, State, any_pinned, any_stuck, recency
from ddpjob.storage import pulse
from ddpjob.storage.volume import Volume


class Committer:
    def __init__(self, slots: Sequence[Slot], volume: Volume, on_done: Callable[[], None] = lambda: None) -> None:
        self.slots = slots
        # Of another node's slots. They are committed only when that node is lost.
        self.copies: Sequence[Slot] = ()
        self.volume = volume
        self._on_done = on_done
        self._work = threading.Event()
        threading.Thread(target=self._serve, name="ddpjob-commit", daemon=True).start()

    @property
    def busy(self) -> bool:
        return any_pinned([*self.slots, *self.copies])

    @property
    def is_stuck(self) -> bool:
        return any_stuck([*self.slots, *self.copies])

    @property
    def refused_step(self) -> int | None:
        """Of the newest snapshot, if the volume has refused it. Ask only while no worker is writing."""
        latest = self._uncommitted() if self.volume.is_behind else []
        return latest[0].label.stamp.step if latest else None

    def wake(self) -> None:
        self._work.set()

    def commit_newest(self, confirm: bool = False) -> None:
        """Call only while no worker is writing. `confirm` accepts a provisional snapshot too."""
        for slot in self.slots:
            if confirm:
                slot.confirm()
            elif slot.state is State.PROVISIONAL and not slot.pinned:
                slot.clear()
        for slot in self._uncommitted():
            slot.pin_for_step(True)
        self.wake()

    def _uncommitted(self) -> list[Slot]:
        """The slot of the newest snapshot, or one for each of this node's ranks if it is sharded."""
        sets = collections.defaultdict(list)
        for slot in self.slots:
            if slot.state is State.WHOLE:
                share = slot.label.stamp.share
                sets[share.set_id if share else slot].append(slot)
        # A kill may have left the newest set without some rank's share.
        latest = max(sets.values(), key=lambda slots: (len(slots), *recency(slots[0])), default=[])
        last, written = self.volume.last, self.volume.written_shares
        stamps = {slot: slot.label.stamp for slot in latest}
        return [
            slot for slot, each in stamps.items() if (not last or last.step < each.step) and each.share not in written
        ]

    def _serve(self) -> None:
        while self._work.wait():
            self._work.clear()
            pinned = [slot for slot in (*self.slots, *self.copies) if slot.pinned]
            for slot in sorted(pinned, key=lambda slot: slot.label.stamp.time):
                if slot.pinned_for_step:
                    self._write(slot, None)
                    slot.pin_for_step(False)
                if slot.pinned_for_names:
                    for name in slot.label.names:
                        self._write(slot, name)
                    slot.unpin_names()
            self._on_done()

    def _write(self, slot: Slot, name: str | None) -> None:
        with pulse.heard_by(slot.note_commit):
            self.volume.write(slot.label.stamp, slot.contents(), name)
        slot.note_commit(moves=False)
