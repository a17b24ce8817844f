"""Puts the state into a slot, or straight onto the volume where no slot fits. It refuses a state that has diverged."""

import dataclasses
import functools
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ddpjob.session.keeper import Keeper
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.state.capture import Capture
from ddpjob.state.slot_writer import NoRoom, SlotWriter
from ddpjob.storage.manifest import rank_file
from ddpjob.storage.stamps import Stamp
from ddpjob.wire.messages import VolumeReport

SAVE_SECONDS = 3600


class Draft(NamedTuple):
    """A snapshot that still lacks the ranks' parts. Until it has them, no run resumes from it."""

    # Without one it refers to the live tensors, so training must wait until it is finished.
    slot: Slot | None
    finish: Callable[[Sequence[bytes]], None]


class Held(NamedTuple):
    """A copy that nobody sees until `store` is called. That is told whether only its names are wanted by then."""

    commits: bool
    store: Callable[[bool], None]
    # It is from a `break`, and becomes a checkpoint if the job succeeds.
    is_last: bool = False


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
        self.is_refusing = False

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
            if (copy := self._copy(captured, stamp, names)) is not None:
                return Draft(copy[0], functools.partial(self._publish, *copy, state, commit))
            if self.slots is not None:
                return None
        return Draft(None, functools.partial(self._write_through, captured, stamp, [None] * commit + list(names)))

    def hold(self, step: int, state: State, commit: bool, names: tuple[str, ...]) -> Held | None:
        """Like `begin`, for a state with no ranks' parts. Training may go on, also where no slot is to be had."""
        stamp = Stamp(step, self._attempt, time.time())
        with torch.no_grad(), self.keeper.counters.busy(SAVE_SECONDS):
            captured = self._capture(commit, thorough := commit or bool(names))
            if not self._is_finite(captured, step, thorough):
                return None
            slots = self.slots
            if slots is None or slots.reserved is not None or (copy := self._copy(captured, stamp, names)) is None:
                return self._spool(captured, stamp, commit, names) if thorough else None
        slots.reserved = copy[0]

        def store(only_names: bool) -> None:
            self._publish(*copy, State.EMPTY if only_names else state, commit and not only_names, [])
            slots.reserved = None

        return Held(commit, store, is_last=state is State.PROVISIONAL)

    def write_named(self, step: int, names: Sequence[str]) -> None:
        """Past the slots, which keep what they hold."""
        with torch.no_grad():
            if self._is_finite(captured := self._capture(False, True), step, thorough=True):
                self._write_through(captured, Stamp(step, self._attempt, time.time()), names, [])

    def report_problem(self, text: str) -> None:
        """To the log, and to the job's status until the next commit succeeds."""
        self.keeper.volume.problem = text
        self.log.warning("%s", text)
        self.report_volume()

    def note_non_finite(self, key: str | None, step: int) -> bool:
        """`key` names a tensor that is not finite, if there is one. Returns whether the state may be saved."""
        volume = self.keeper.volume
        if (key is not None) != self.is_refusing:
            self.is_refusing = key is not None
            volume.problem = key and (
                f"{key} is not finite at step {step}, so nothing is saved until it is. "
                "The last good snapshot and checkpoint are kept."
            )
            if self.is_refusing:
                self.log.warning("%s", volume.problem)
            self.report_volume()
        return key is None

    def report_volume(self) -> None:
        self.keeper.tell(VolumeReport(self.keeper.volume.problem, self.keeper.volume.last))

    def _copy(self, captured: Capture, stamp: Stamp, names: tuple[str, ...]) -> tuple[Slot, Label] | None:
        if self.slots is None or (slot := self.slots.free_slot()) is None:
            return None
        try:
            return slot, Label(stamp, self.slots.copy(captured, slot), names)
        except NoRoom as reason:
            self.log.warning("%s. Checkpoints go straight to the volume, and a crash goes back to the last", reason)
            self.slots = None
            return None

    def _spool(self, captured: Capture, stamp: Stamp, commit: bool, names: tuple[str, ...]) -> Held | None:
        """To a file with no name on the volume, which goes away with this process."""
        volume, spans, end = self.keeper.volume, {}, HEADER_BYTES
        try:
            file = tempfile.TemporaryFile(dir=volume.store.folder.parent)  # noqa: SIM115  # `store` closes it
            spool = Slot(file.fileno())
            for name, chunks in captured.contents().items():
                start = end
                for chunk in chunks:
                    end += spool.write(chunk, end)
                spans[name] = start, end - start
            spool.publish(Label(stamp, spans), State.EMPTY, commit_step=False)
        except OSError as error:
            self.report_problem(f"the checkpoint of step {stamp.step} could not be written: {error.strerror}")
            return None

        def store(only_names: bool) -> None:
            with file:
                for name in [None] * (commit and not only_names) + list(names):
                    self.keeper.counters.note_progress()
                    volume.write(stamp, spool.contents(), name)
                    self.report_volume()

        return Held(commit, store)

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
                self.report_volume()

    def _is_finite(self, captured: Capture, step: int, thorough: bool) -> bool:
        return self.note_non_finite(captured.first_non_finite(thorough or self.is_refusing), step)
