"""Stands in for the `Session` inside one Hogwild process.

It saves the process's own state, such as its optimizer, into its seat (see `seat.py`). It sends reports and requests
for a checkpoint to the supervising process, which has the real session.
"""

import contextlib
import io
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

import torch

from ddpjob.frontends.hogwild.seat import SaveRequest, Seat
from ddpjob.session.registry import check_new
from ddpjob.session.reports import as_number
from ddpjob.state import trees
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.wire.messages import Reported

_SNAPSHOT_SHARE = 0.003
_REPORT_SECONDS = 0.05


class SeatSession:
    def __init__(self, seat: Seat, start: Cursor, supervisor: Connection, log: logging.Logger) -> None:
        stored = torch.load(io.BytesIO(state), weights_only=True) if (state := seat.load()) else {}
        self.cursor = Cursor(**stored["cursor"]) if stored else start
        self.counters = seat.counters
        self.log = log
        # Its function has returned, so it is not run again.
        self.is_closed: bool = stored.get("is_done", False)
        self.stays_left = False
        self.objects: dict[Key, Any] = {}
        self._stored: dict[str, Any] = stored.get("objects", {})
        self._seat, self._supervisor = seat, supervisor
        self._values: dict[str, float] = {}
        self._report_at = self._snapshot_at = 0.0
        # Without a loop of the library's, a restart begins the function again. Its progress then counts from here.
        self._first_step = self._counts_from = self.cursor.step
        self.counters.step, self.counters.epoch = self.cursor.step, self.cursor.epoch

    def track(self, name: str, item: Any) -> None:
        key = Key(Kind.REGISTERED, name)
        check_new(key, item, self.objects)
        self.objects[key] = item
        if name in self._stored:
            item.load_state_dict(self._stored.pop(name))

    def admit(self, reason: str) -> None:
        """The job's status says already that Hogwild is not exact."""
        self.log.warning("%s", reason)

    def begin_loop(self) -> None:
        self._counts_from = 0

    def step_done(self, count: int = 1) -> None:
        self.cursor.step += count
        self.counters.step, self.counters.passed_step = self.cursor.step, self.cursor.step - self._counts_from
        self.counters.note_progress()

    def safe_point(self, can_save: Callable[[], bool] = lambda: True, without_step: bool = False) -> None:
        if time.monotonic() > self._snapshot_at:
            self._snapshot()

    def end_loop(self) -> None:
        self._counts_from = self._first_step

    def leave_loop(self, is_break: bool) -> None:
        self.end_loop()

    def report(self, values: Mapping[str, Any]) -> None:
        self._values.update({name: float(as_number(name, value)) for name, value in values.items()})
        if time.monotonic() > self._report_at:
            self.send_values()

    def send_values(self) -> None:
        if self._values:
            self._supervisor.send(Reported(self._values))
        self._values, self._report_at = {}, time.monotonic() + _REPORT_SECONDS

    def save(self, name: str | None) -> None:
        self._supervisor.send(SaveRequest(name))

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self.counters.busy(seconds)

    def close(self) -> None:
        self.is_closed = True
        self.send_values()
        self._snapshot()

    def work(self) -> None:
        """Nothing: only the supervisor's time is measured, and each object was restored as it came."""

    restore = discard_report = wait_for_data = work

    def _snapshot(self) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        tensors: dict[str, torch.Tensor] = {}
        # Taken apart and joined again, which leaves only what `weights_only` can load.
        states = {key.name: item.state_dict() for key, item in self.objects.items()}
        objects = trees.join(trees.split(states, "", tensors, "a Hogwild process"), tensors.__getitem__)
        torch.save({"cursor": asdict(self.cursor), "objects": objects, "is_done": self.is_closed}, buffer)
        self._seat.store(buffer.getbuffer())
        self._snapshot_at = time.monotonic() + (time.monotonic() - started) / _SNAPSHOT_SHARE
