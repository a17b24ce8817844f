"""Decides, between two steps, whether this rank takes a snapshot, commits it, or pauses for a planned stop."""

import logging
import math
import time

import torch

from ddpjob.errors import Error
from ddpjob.session.cadence import Cadence, part_of
from ddpjob.session.group import Group
from ddpjob.session.keeper import Host
from ddpjob.session.registry import Registry
from ddpjob.session.reports import Reports
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.snapshots.committer import Volume
from ddpjob.snapshots.slots import Label, Slot, State
from ddpjob.state.capture import Capture, Cursor, capture
from ddpjob.state.slot_writer import NoRoom, SlotWriter
from ddpjob.storage.store import Stamp, check_name
from ddpjob.wire.settings import JobSettings

_MAX_NAMES = 16
_SAVE_SECONDS = 3600


class Saver:
    def __init__(
        self,
        group: Group,
        host: Host,
        volume: Volume,
        registry: Registry,
        cursor: Cursor,
        settings: JobSettings,
        reports: Reports,
        stopwatch: Stopwatch,
        log: logging.Logger,
    ) -> None:
        self._group = group
        self._host = host
        self._volume = volume
        self._registry = registry
        self._cursor = cursor
        self._settings = settings
        self._reports = reports
        self._stopwatch = stopwatch
        self._log = log
        self._writer: SlotWriter | None = SlotWriter(host.slots, group.device)
        self._cadence = Cadence(part_of(group) if host.has_agent else 0, settings, time.monotonic())
        self._commit_at = self._next_commit_time()
        self._committed_step = cursor.step
        self._requested = False
        self._names: list[str] = []
        self._provisional: Slot | None = None
        self._next_step_done: torch.Event | torch.cuda.Event | None = None
        self._refusing = False

    @property
    def has_requests(self) -> bool:
        return self._requested or bool(self._names)

    def request(self, name: str | None) -> None:
        if name is None:
            self._requested = self._group.is_main
            return
        check_name(name)
        if self._group.is_main and name not in self._names:
            if len(self._names) == _MAX_NAMES:
                raise Error(f"one step can be saved under {_MAX_NAMES} names at most.")
            self._names.append(name)

    def between_steps(self) -> None:
        if self._provisional is not None:
            if self._next_step_done is None and self._group.device.type == "cuda":  # so far it is only queued
                self._next_step_done = torch.cuda.current_stream(self._group.device).record_event()
            if self._next_step_done is None or self._next_step_done.query():
                self._confirm()
        if self._host.board.pause_wanted:
            self._pause()
        now = time.monotonic()
        if self._group.is_main and (self._requested or self._commit_is_due(now)):
            self._save(State.WHOLE, commit=True)
        elif self._names:
            self._save(State.WHOLE, commit=False)
        elif now >= self._cadence.due_at:
            self._provisional = self._save(State.WHOLE if self._group.is_main else State.PROVISIONAL, commit=False)

    def save_and_wait(self, at_loop_end: bool) -> None:
        """Rank 0 only. Outside a loop the state may hold the script's later changes, so only a request stores it."""
        if self._requested and not at_loop_end and self._cursor.step == self._committed_step > 0:
            self._log.warning(
                "step %d has its checkpoint already, and that is never rewritten. To keep later changes, use "
                "run.save(name) or run.export",
                self._cursor.step,
            )
        commit = self._requested or (at_loop_end and self._cursor.step > self._committed_step)
        if commit or self._names:
            self._save(State.WHOLE if commit else State.PROVISIONAL, commit)
        with self._stopwatch.snapshot(counts_as_stall=False):
            self._host.wait_for_commits()

    def loop_was_left(self) -> None:
        """Rank 0 only. A `break` and an exception look alike here, so only a clean exit confirms this snapshot."""
        writer = self._writer
        has_room = self._host.has_agent and writer is not None and writer.free_slot(evict_newest=False) is not None
        if self.has_requests or has_room:
            self._save(State.PROVISIONAL, commit=False)
        if any(slot.pinned_for_names for slot in self._host.slots):  # the script may load it next
            self._host.wait_for_commits()

    def close(self, clean_exit: bool) -> None:
        if not self._host.has_agent:
            self._host.wait_for_commits()
            if clean_exit and self._requested:  # `run.save()`, then `break`
                self._host.commit_provisional()
                self._host.wait_for_commits()

    def _confirm(self) -> None:
        """One more step is done, so rank 0 has run all its code of the step that the snapshot holds."""
        if self._provisional is not None:
            self._provisional.confirm()
        self._provisional = self._next_step_done = None

    def _commit_is_due(self, now: float) -> bool:
        every = self._settings.checkpoint_every_steps
        if every and self._cursor.step // every > self._committed_step // every:
            return True
        return now >= self._commit_at and not self._host.committing

    def _next_commit_time(self) -> float:
        return time.monotonic() + (self._settings.checkpoint_every_seconds or math.inf)

    def _pause(self) -> None:
        self._save(State.WHOLE, commit=True)
        self._host.board.passed_step = self._cursor.step
        self._host.tell({"event": "paused"})
        while True:  # until the agent ends the attempt
            time.sleep(3600)

    @torch.no_grad()
    def _save(self, state: State, commit: bool) -> Slot | None:
        names, self._names = tuple(self._names), []
        if commit:
            self._requested, self._committed_step, self._commit_at = False, self._cursor.step, self._next_commit_time()
        if self._group.device.type == "cuda":
            torch.cuda.synchronize()  # finishing the queued steps is training, and no cost of the snapshot
            if self._next_step_done is not None:
                self._confirm()
        with self._stopwatch.snapshot():
            if commit or names:
                self._host.wait_for_commits()
            started = time.perf_counter()
            stamp = Stamp(self._cursor.step, self._settings.attempt, time.time())
            with self._host.board.busy(_SAVE_SECONDS):
                slot = self._store(stamp, state, commit, names)
        if self._writer is not None:
            self._cadence.note_snapshot(time.perf_counter() - started - self._writer.set_up_seconds, time.monotonic())
        return slot

    def _store(self, stamp: Stamp, state: State, commit: bool, names: tuple[str, ...]) -> Slot | None:
        # Rank 0's snapshots last only as long as its agent, which has the lines.
        lines = self._reports.before_snapshot(carries_lines=commit or not self._group.is_main)
        captured = capture(self._cursor, self._registry.objects, lines)
        if not self._is_finite(captured, thorough=commit or bool(names)):
            return None
        if self._writer is not None:
            if (slot := self._writer.free_slot()) is None:
                return None
            try:
                slot.publish(Label(stamp, self._writer.copy(captured, slot), names), state, commit)
            except NoRoom as reason:
                self._log.warning(
                    "%s. Checkpoints go straight to the volume, and a crash goes back to the last", reason
                )
                self._writer = None
                self._cadence.stop()
            else:
                if commit or names:
                    self._host.start_commit()
                return slot
        for name in ([None] if commit else []) + list(names):
            self._volume.write(stamp, captured.contents(), name)
            self._report_volume()
        return None

    def _is_finite(self, captured: Capture, thorough: bool) -> bool:
        key = captured.first_non_finite(thorough or self._refusing)
        if (key is not None) != self._refusing:
            self._refusing = key is not None
            self._volume.problem = key and (
                f"{key} is not finite at step {self._cursor.step}, so nothing is saved until it is. "
                "The last good snapshot and checkpoint are kept."
            )
            if self._refusing:
                self._log.warning("%s", self._volume.problem)
            self._report_volume()
        return key is None

    def _report_volume(self) -> None:
        last = self._volume.last
        self._host.tell({"event": "volume", "problem": self._volume.problem, "last": last and (last.step, last.path)})
