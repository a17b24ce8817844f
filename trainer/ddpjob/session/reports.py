"""Carries the values that a script reports to the agent and to `metrics.jsonl`.

A step waits for neither of those, and does not wait for the GPU to compute a reported tensor.
"""

import collections
import contextlib
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.session.keeper import Keeper
from ddpjob.trackers import metrics_file
from ddpjob.trackers.recorder import UNWRITTEN_SECONDS
from ddpjob.wire.messages import Reported
from ddpjob.wire.protocol import MAX_REPORTED_NAMES

MAX_NAME_LENGTH = 128
_SEND_SECONDS = 0.25
_MAX_BACKLOG_BYTES = 64 * 2**20


class _OnItsWay:
    """A number that the GPU has yet to compute and copy."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        # A wait for the default kind of event spins on a core.
        self.arrival = torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(blocking=True))

    def __float__(self) -> float:
        if not self.arrival.query():
            self.arrival.synchronize()
        return float(self._copy)


Row = dict[str, float | _OnItsWay]


class Reports:
    def __init__(self, keeper: Keeper, device: torch.device, keeps_lines: bool, log: logging.Logger) -> None:
        """`keeps_lines` is for the ranks that take snapshots."""
        # Rank 0's way to metrics.jsonl.
        self.pipe: int | None = None
        self.unwritten_seconds = UNWRITTEN_SECONDS
        self._keeper = keeper
        self._device = device
        self._keeps_lines = keeps_lines
        self._log = log
        self._latest: Row = {}
        self._row: Row = {}
        self._rows: collections.deque[tuple[int, Row]] = collections.deque()
        self._young_lines: collections.deque[tuple[float, bytes]] = collections.deque()
        self._backlog = bytearray()
        self._changed = self._dropped = False
        self._closing = threading.Event()
        self._sending = threading.Lock()
        self._thread = threading.Thread(target=self._send_regularly, name="ddpjob-reports", daemon=True)
        self._thread.start()

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in self._latest or self._admit(name):
                self._latest[name] = self._row[name] = as_number(name, value)
        self._changed = True

    def end_step(self, step: int) -> None:
        """What was reported since the last call becomes the line of `step`."""
        if self._row and self._keeps_lines:
            self._rows.append((step, self._row))
        self._row = {}
        if self._rows or self._backlog:
            self._write_rows(wait=False)

    def discard_row(self) -> None:
        self._row = {}

    def before_snapshot(self, carries_lines: bool) -> str:
        """Waits for the GPU's values, and returns the lines that may not be on the volume yet."""
        self._write_rows(wait=True)
        return b"".join(line for _, line in self._young_lines).decode() if carries_lines else ""

    def flush(self) -> None:
        with self._sending:
            if self._changed:
                self._changed = False
                values = {name: float(value) for name, value in self._latest.copy().items()}
                self._keeper.tell(Reported(values))

    def close(self, clean_exit: bool) -> None:
        self._closing.set()
        if not clean_exit and self._device.type == "cuda":  # its values may be stuck behind a collective
            return
        self._thread.join()
        self.flush()
        self._write_rows(wait=True)
        while clean_exit and self.pipe is not None and self._keeper.wait_for_lines() and self._backlog:
            size = len(self._backlog)
            self._write_backlog(self.pipe)
            if len(self._backlog) == size:  # the volume takes nothing
                return

    def let_go(self) -> None:
        """After `close`, in a worker that lives on."""
        pipe, self.pipe = self.pipe, None
        if pipe is not None:
            os.close(pipe)

    def _write_rows(self, wait: bool) -> None:
        while self._rows and (wait or self._device.type == "cpu" or _has_arrived(self._rows[0][1])):
            step, row = self._rows.popleft()
            now, line = time.monotonic(), metrics_file.line_for(step, {name: float(row[name]) for name in row})
            self._young_lines.append((now, line))
            while self._young_lines[0][0] < now - self.unwritten_seconds:
                self._young_lines.popleft()
            if self.pipe is not None and len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += line
        if self._backlog and self.pipe is not None:
            self._write_backlog(self.pipe)

    def _write_backlog(self, pipe: int) -> None:
        try:
            del self._backlog[: os.write(pipe, self._backlog)]
        except BlockingIOError:
            pass  # the volume is slow
        except OSError:
            self.pipe = None

    def _admit(self, name: str) -> bool:
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise Error(
                f"{name[:40]!r} cannot name a reported value. Use up to {MAX_NAME_LENGTH} printable characters."
            )
        if len(self._latest) >= MAX_REPORTED_NAMES and not self._dropped:
            self._dropped = True
            self._log.warning("run.report keeps %d names. %r and later new names are dropped", MAX_REPORTED_NAMES, name)
        return len(self._latest) < MAX_REPORTED_NAMES

    def _send_regularly(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        with contextlib.suppress(RuntimeError):  # a CUDA error, which the training thread raises too
            while not self._closing.wait(_SEND_SECONDS):
                self.flush()
                if self._device.type == "cuda":
                    self._keeper.counters.gpu_memory = torch.cuda.memory_reserved(self._device)


def _has_arrived(row: Row) -> bool:
    return all(value.arrival.query() for value in row.values() if isinstance(value, _OnItsWay))


def as_number(name: str, value: Any) -> float | _OnItsWay:
    try:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return _OnItsWay(value) if value.is_cuda else float(value.item())
        if not isinstance(value, str | bytes | torch.Tensor):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
    raise Error(f"run.report({name}=...) got {found}. Give it one number, for example with .mean().")
