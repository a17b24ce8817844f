"""Puts the state into a slot, or straight onto the volume where no slot fits. It refuses a state that has diverged."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ddpjob.session.keeper import Keeper
from ddpjob.snapshots.slots import Label, Slot, State
from ddpjob.state.capture import Capture
from ddpjob.state.slot_writer import NoRoom, SlotWriter
from ddpjob.storage.manifest import rank_file
from ddpjob.storage.store import Stamp
from ddpjob.wire.messages import VolumeReport

SAVE_SECONDS = 3600


class Draft(NamedTuple):
    """A snapshot that still lacks the ranks' parts. Until it has them, no run resumes from it."""

    # Without one it refers to the live tensors, so training must wait until it is finished.
    slot: Slot | None
    finish: Callable[[Sequence[bytes]], None]


def _files_of(parts: Sequence[bytes]) -> dict[str, bytes]:
    return {rank_file(rank): data for rank, data in enumerate(parts)}


class Writer:
    def __init__(
        self,
        keeper: Keeper,
        device: torch.device,
        attempt: int,
        capture: Callable[[bool, bool], Capture],
        log: logging.Logger,
    ) -> None:
        """`capture` is told whether the state is for a commit, and whether it goes to the volume at all."""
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

    def begin(self, step: int, state: State, commit: bool, names: tuple[str, ...] = ()) -> Draft | None:
        """Copies the replicated state. None if it cannot be saved now."""
        stamp = Stamp(step, self._attempt, time.time())
        with torch.no_grad(), self.keeper.counters.busy(SAVE_SECONDS):
            thorough = commit or bool(names)
            captured = self._capture(commit, thorough)
            if not self._is_finite(captured, step, thorough):
                return None
            if self.slots is not None:
                if (slot := self.slots.free_slot()) is None:
                    return None
                try:
                    label = Label(stamp, self.slots.copy(captured, slot), names)
                    return Draft(slot, functools.partial(self._publish, slot, label, state, commit))
                except NoRoom as reason:
                    self.log.warning(
                        "%s. Checkpoints go straight to the volume, and a crash goes back to the last", reason
                    )
                    self.slots = None
        return Draft(None, functools.partial(self._write_through, captured, stamp, [None] * commit + list(names)))

    def write_named(self, step: int, names: Sequence[str]) -> None:
        """Past the slots, which keep what they hold."""
        with torch.no_grad():
            if self._is_finite(captured := self._capture(False, True), step, thorough=True):
                self._write_through(captured, Stamp(step, self._attempt, time.time()), names, [])

    def report_problem(self, text: str) -> None:
        """To the log, and to the job's status until the next commit succeeds."""
        self.keeper.volume.problem = text
        self.log.warning("%s", text)
        self._report_volume()

    def _publish(self, slot: Slot, label: Label, state: State, commit: bool, parts: Sequence[bytes]) -> None:
        files = slot.append(label.files, _files_of(parts))
        slot.publish(dataclasses.replace(label, files=files), state, commit)
        if commit or label.names:
            self.keeper.start_commit()

    def _write_through(
        self, captured: Capture, stamp: Stamp, names: Sequence[str | None], parts: Sequence[bytes]
    ) -> None:
        own_files = {file: [data] for file, data in _files_of(parts).items()}
        with self.keeper.counters.busy(SAVE_SECONDS):
            for name in names:
                self.keeper.volume.write(stamp, {**captured.contents(), **own_files}, name)
                self._report_volume()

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
