"""Writes pinned slots to the volume in the background: in the agent, or in a worker that has none."""

import threading
import time
from collections.abc import Callable, Sequence

from ddpjob.snapshots.slots import Slot, State, any_pinned, newest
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

    def wake(self) -> None:
        self._work.set()

    def commit_newest(self, confirm: bool = False) -> None:
        """Call only while no worker is writing. `confirm` accepts a provisional snapshot too."""
        for slot in self.slots:
            if confirm:
                slot.confirm()
            elif slot.state is State.PROVISIONAL and not slot.pinned:
                slot.clear()
        latest, last = newest(self.slots), self.volume.last
        if latest is not None and (last is None or last.step < latest.label.stamp.step):
            latest.pin_for_step(True)
        self.wake()

    def commit_and_clear(self) -> None:
        self.commit_newest()
        while self.busy:
            time.sleep(0.005)
        for slot in self.slots:
            slot.clear()

    def _serve(self) -> None:
        while self._work.wait():
            self._work.clear()
            for slot in sorted((slot for slot in self.slots if slot.pinned), key=lambda slot: slot.label.stamp.time):
                label = slot.label
                if slot.pinned_for_step:
                    self.volume.write(label.stamp, slot.contents())
                    slot.pin_for_step(False)
                if slot.pinned_for_names:
                    for name in label.names:
                        self.volume.write(label.stamp, slot.contents(), name)
                    slot.unpin_names()
            self._on_done()
