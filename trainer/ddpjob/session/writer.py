"""Puts the state into a slot, or straight onto the volume where no slot fits. It refuses a state that has diverged."""

import logging
import time
from collections.abc import Callable

import torch

from ddpjob.session.keeper import Keeper
from ddpjob.snapshots.slots import Label, Slot, State
from ddpjob.state.capture import Capture
from ddpjob.state.slot_writer import NoRoom, SlotWriter
from ddpjob.storage.store import Stamp
from ddpjob.wire.messages import VolumeReport

_SAVE_SECONDS = 3600


class Writer:
    def __init__(
        self,
        keeper: Keeper,
        device: torch.device,
        attempt: int,
        capture: Callable[[bool], Capture],
        log: logging.Logger,
    ) -> None:
        """`capture` is told whether the state is for a commit."""
        self.keeper = keeper
        self.device = device
        self.log = log
        # None once it is known that the state does not fit.
        self.slots: SlotWriter | None = SlotWriter(keeper.slots, device)
        self._attempt = attempt
        self._capture = capture
        self._is_refusing = False

    @property
    def has_spare_slot(self) -> bool:
        return self.slots is not None and self.slots.free_slot(evict_newest=False) is not None

    def write(self, step: int, state: State, commit: bool, names: tuple[str, ...]) -> Slot | None:
        stamp = Stamp(step, self._attempt, time.time())
        with torch.no_grad(), self.keeper.counters.busy(_SAVE_SECONDS):
            captured = self._capture(commit)
            if not self._is_finite(captured, step, thorough=commit or bool(names)):
                return None
            if self.slots is not None:
                if (slot := self.slots.free_slot()) is None:
                    return None
                try:
                    slot.publish(Label(stamp, self.slots.copy(captured, slot), names), state, commit)
                except NoRoom as reason:
                    self.log.warning(
                        "%s. Checkpoints go straight to the volume, and a crash goes back to the last", reason
                    )
                    self.slots = None
                else:
                    if commit or names:
                        self.keeper.start_commit()
                    return slot
            for name in ([None] if commit else []) + list(names):
                self.keeper.volume.write(stamp, captured.contents(), name)
                self._report_volume()
        return None

    def _is_finite(self, captured: Capture, step: int, thorough: bool) -> bool:
        key, volume = captured.first_non_finite(thorough or self._is_refusing), self.keeper.volume
        if (key is not None) != self._is_refusing:
            self._is_refusing = key is not None
            volume.problem = key and (
                f"{key} is not finite at step {step}, so nothing is saved until it is. "
                "The last good snapshot and checkpoint are kept."
            )
            if self._is_refusing:
                self.log.warning("%s", volume.problem)
            self._report_volume()
        return key is None

    def _report_volume(self) -> None:
        self.keeper.tell(VolumeReport(self.keeper.volume.problem, self.keeper.volume.last))
