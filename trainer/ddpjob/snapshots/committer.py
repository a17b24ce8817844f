"""Writes pinned slots to the volume in the background: in the agent, or in a worker that has none."""

import threading
from collections.abc import Callable, Sequence

from ddpjob.snapshots.slots import Slot, State, any_pinned, any_stuck, newest
from ddpjob.storage import pulse
from ddpjob.storage.volume import Volume


class Committer:
    def __init__(self, slots: Sequence[Slot], volume: Volume, on_done: Callable[[], None] = lambda: None) -> None:
        self.slots = slots
        self.volume = volume
        self._on_done = on_done
        self._work = threading.Event()
        threading.Thread(target=self._serve, name="ddpjob-commit", daemon=True).start()

    @property
    def busy(self) -> bool:
        return any_pinned(self.slots)

    @property
    def is_stuck(self) -> bool:
        return any_stuck(self.slots)

    @property
    def refused_step(self) -> int | None:
        """Of the newest snapshot, if the volume has refused it. Ask only while no worker is writing."""
        latest = self._uncommitted() if self.volume.is_behind else None
        return None if latest is None else latest.label.stamp.step

    def wake(self) -> None:
        self._work.set()

    def commit_newest(self, confirm: bool = False) -> None:
        """Call only while no worker is writing. `confirm` accepts a provisional snapshot too."""
        for slot in self.slots:
            if confirm:
                slot.confirm()
            elif slot.state is State.PROVISIONAL and not slot.pinned:
                slot.clear()
        if (latest := self._uncommitted()) is not None:
            latest.pin_for_step(True)
        self.wake()

    def _uncommitted(self) -> Slot | None:
        latest, last = newest(self.slots), self.volume.last
        return latest if latest is not None and (last is None or last.step < latest.label.stamp.step) else None

    def _serve(self) -> None:
        while self._work.wait():
            self._work.clear()
            for slot in sorted((slot for slot in self.slots if slot.pinned), key=lambda slot: slot.label.stamp.time):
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
