"""The program that feeds one tracker: it reads `metrics.jsonl` as that grows, and passes each step on once.

After a fault the run may go back and repeat some steps. Those have the same values as before, so this program waits
until the run is past the last step that it has passed on.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from ddpjob.trackers import metrics_file
from ddpjob.trackers.followers import FINISH_SECONDS

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 30.0
_READ_BYTES = 2**20


class Sink(Protocol):
    # The last step that the tracker had before this process.
    last_step: int

    def add(self, step: int, values: dict[str, float]) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


def main() -> None:
    name, folder, descriptor, resumed_step = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    os.nice(5)
    finishing = threading.Event()
    threading.Thread(target=_await_the_end, args=(finishing,), daemon=True).start()
    has_warned = False
    while True:
        is_last_try = finishing.is_set()
        try:
            with contextlib.closing(_open(name, folder, resumed_step)) as sink:
                _follow(sink, descriptor, finishing)
            return
        except Exception as error:
            if not has_warned:
                has_warned = True
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                print(f"ddpjob: {name} fails, and is tried again while training goes on: {reason}", file=sys.stderr)
            if is_last_try:
                return
            finishing.wait(_RETRY_SECONDS)


def _await_the_end(finishing: threading.Event) -> None:
    os.read(0, 1)
    finishing.set()
    time.sleep(FINISH_SECONDS + 1)  # for when no agent is left to do this
    os.killpg(0, signal.SIGKILL)


def _open(name: str, folder: Path, resumed_step: int) -> Sink:
    if name == "tensorboard":
        from ddpjob.trackers.to_tensorboard import TensorBoard

        return TensorBoard(folder / "tensorboard", resumed_step)
    from ddpjob.trackers.to_wandb import WeightsAndBiases

    return WeightsAndBiases(folder)


def _follow(sink: Sink, descriptor: int, finishing: threading.Event) -> None:
    # The last step's names are kept, since a report after a loop adds to that step's line.
    last_step, known = sink.last_step, None
    while True:
        is_last_round, has_news = finishing.is_set(), False
        data = os.pread(descriptor, _READ_BYTES, metrics_file.end_of_step(descriptor, max(last_step - 1, -1)))
        for step, values in _rows_in(data):
            if step > last_step:
                last_step, known = step, set[str]()
            known = set(values) if known is None else known
            if step == last_step and (news := {name: value for name, value in values.items() if name not in known}):
                sink.add(step, news)
                known.update(news)
                has_news = True
        if has_news:
            sink.flush()
        if not has_news or len(data) < _READ_BYTES:
            if is_last_round:
                return
            finishing.wait(_POLL_SECONDS)


def _rows_in(data: bytes) -> Iterator[tuple[int, dict[str, float]]]:
    for line in data.splitlines():
        try:
            values = {name: float(value) for name, value in json.loads(line).items()}
            step = int(values.pop("step"))
        except (ValueError, TypeError, KeyError, AttributeError):
            continue  # it is being written, or is not ours
        yield step, values
