"""Copies the state into a slot of shared memory, or writes it straight to the volume if memory is too short.

It refuses a state whose weights are no longer finite, so that a run which has diverged keeps its last good snapshot and
checkpoint.
"""

import dataclasses
import functools
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ddpjob.session.copier import Copier
from ddpjob.session.keeper import Keeper
from ddpjob.snapshots.board import TICKET_BYTES
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State, newest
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


class _Copy(NamedTuple):
    slot: Slot
    label: Label
    # Runs an action once the slot is filled and known to be right.
    when_right: Callable[[Callable[[], None]], None]


def _files_of(parts: Sequence[bytes]) -> dict[str, bytes]:
    return {rank_file(rank): data for rank, data in enumerate(parts)}


class Writer:
    def __init__(
        self,
        keeper: Keeper,
        device: torch.device,
        attempt: int,
        capture: Callable[[bool, bool], Capture],
        copier: Copier,
        log: logging.Logger,
    ) -> None:
        """`capture` is told whether the state is for a commit, and whether it goes to the volume at all."""
        self.keeper = keeper
        self.device = device
        self.log = log
        # None once it is known that the state does not fit.
        self.slots: SlotWriter | None = SlotWriter(keeper.slots, device)
        self.copier = copier
        # For the slots, between the training thread, the relay's listener and a rescue.
        self.turn = threading.RLock()
        # A rescue has taken this slot. The worker is about to be killed, and writes no other.
        self.rescued: Slot | None = None
        self._attempt = attempt
        self._capture = capture
        self.is_refusing = False

    @property
    def has_spare_slot(self) -> bool:
        self.copier.settle()
        return self.slots is not None and self.slots.free_slot(evict_newest=False) is not None

    def is_busy(self) -> bool:
        """With work beside the training."""
        return self.copier.is_busy or (self.slots is not None and self.slots.memory.is_growing)

    def begin(
        self,
        step: int,
        state: State,
        commit: bool,
        names: tuple[str, ...] = (),
        is_routine: bool = False,
        ticket: bytes | None = None,
    ) -> Draft | None:
        """Copies the replicated state. None if it cannot be saved now.

        A routine snapshot is one that only the cadence has asked for. With a `ticket`, the node's other ranks help.
        """
        stamp = Stamp(step, self._attempt, time.time())
        with torch.no_grad(), self.keeper.counters.busy(SAVE_SECONDS):
            thorough = commit or bool(names)
            captured = self._capture(commit, thorough)
            if not self._is_finite(captured, step, thorough):
                return None
            if (copy := self._copy(captured, stamp, names, is_routine, ticket)) is not None:
                return Draft(copy.slot, functools.partial(self._publish, copy, state, commit))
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
        slots.reserved = copy.slot

        def store(only_names: bool) -> None:
            self._publish(copy, State.EMPTY if only_names else state, commit and not only_names, [])
            slots.reserved = None

        return Held(commit, store, is_last=state is State.PROVISIONAL)

    def help(self, ticket: bytes) -> None:
        """With the snapshot of this node's first rank."""
        with self.turn, torch.no_grad():
            if self.slots is not None and self.rescued is None:
                self.copier.help(self.slots, ticket)

    def rescue(
        self,
        captured: Capture,
        step: int,
        more: Mapping[str, bytes],
        is_right: Callable[[Iterable[tuple[torch.Tensor, torch.Tensor]]], bool],
    ) -> None:
        """Call it with `turn` held. It keeps the newest snapshot, and takes no memory that the slots do not have."""
        slots, last = self.slots, newest(self.keeper.slots)
        if slots is None or self.copier.is_busy or (last is not None and last.label.stamp.step >= step):
            return
        needed = sum(each.nbytes for tensors in captured.tensors.values() for each in tensors.values())
        held = slots.reserved  # as from an exception that has ended the loop. The fault would lose it anyway
        slot = held if held and held.state is State.EMPTY and not held.pinned else slots.free_slot(evict_newest=False)
        if slot is None or slot.size < needed or captured.first_non_finite(thorough=False):
            return
        self.rescued = slot
        self.copier.end_order(bytes(TICKET_BYTES))  # a rank may still be helping a dead one
        files, targets = slots.open(captured, slot)
        slots.memory.transfer((each.view, each.tensor) for each in targets)
        if is_right((each.tensor, each.view) for each in targets):
            label = Label(Stamp(step, self._attempt, time.time()), slot.append(files, more))
            slot.publish(label, State.RESCUED, commit_step=False)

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

    def _copy(
        self,
        captured: Capture,
        stamp: Stamp,
        names: tuple[str, ...],
        is_routine: bool = False,
        ticket: bytes | None = None,
    ) -> _Copy | None:
        self.copier.settle()
        with self.turn:
            if (slots := self.slots) is None or self.rescued is not None or (slot := slots.free_slot()) is None:
                return None
            try:
                if is_routine and slots.puts_off(captured):
                    return None
                files, targets = slots.open(captured, slot)
            except NoRoom as reason:
                self.log.warning("%s. Checkpoints go straight to the volume, and a crash goes back to the last", reason)
                self.slots = None
                return None
            return _Copy(slot, Label(stamp, files, names), self.copier.fill(slots, slot, targets, ticket, is_routine))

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

    def _publish(self, copy: _Copy, state: State, commit: bool, parts: Sequence[bytes]) -> None:
        slot, label, when_right = copy

        def publish() -> None:
            with self.turn:
                if slot is self.rescued:
                    return
                files = slot.append(label.files, _files_of(parts))
                slot.publish(dataclasses.replace(label, files=files), state, commit)
            if commit or label.names:
                self.keeper.start_commit()

        when_right(publish)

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
