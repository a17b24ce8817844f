"""Writes reported values to TensorBoard's event files.

It uses TensorBoard's own writer, because PyTorch's `SummaryWriter` would make this process import torch.
"""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class TensorBoard:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._bookmark = folder / ".last-step"
        written = self._bookmark.read_text() if self._bookmark.exists() else ""
        self.last_step = self._step = min(int(written), resumed_step) if written.isdecimal() else -1
        self._writer = EventFileWriter(str(folder), max_queue_size=1000)
        # Readers then drop what earlier files hold from this step on.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=self.last_step + 1, session_log=restart))

    def add(self, step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._step = step

    def flush(self) -> None:
        self._writer.flush()
        self._bookmark.write_text(str(self._step))

    def close(self) -> None:
        self._writer.close()
