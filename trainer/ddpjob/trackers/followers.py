"""Starts and stops one process for each tracker, so that a tracker that is slow or down holds up nothing else."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.trackers import metrics_file
from ddpjob.wire.protocol import python_program

# Each is the name of its library too.
TRACKERS = ("tensorboard", "wandb")
FINISH_SECONDS = 25


def checked(trackers: object) -> list[str]:
    names = list(trackers) if isinstance(trackers, Iterable) and not isinstance(trackers, str) else [trackers]
    for name in names:
        if name not in TRACKERS:
            raise Error(f"the tracker {name!r} is unknown. Use {' or '.join(map(repr, TRACKERS))}.")
        found = importlib.util.find_spec(str(name))
        if found is None or found.origin is None:  # a mere folder of that name, as wandb leaves
            raise Error(f"the tracker {name!r} is not installed. Install it with: pip install {name}")
    return sorted(set(map(str, names)))


class Followers:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, names: list[str], folder: Path, step: int, python: str, environment: Mapping[str, str]) -> None:
        """Those that still run from an earlier attempt carry on."""
        for name in names:
            if name in self._processes and self._processes[name].poll() is None:
                continue
            with (folder / metrics_file.NAME).open("rb") as file:
                arguments = [name, str(folder), str(file.fileno()), str(step)]
                self._processes[name] = subprocess.Popen(
                    [python, "-c", python_program("ddpjob.trackers.follow"), *arguments],
                    # The script's own wandb service would end with its worker.
                    env={variable: value for variable, value in environment.items() if variable != "WANDB_SERVICE"},
                    stdin=subprocess.PIPE,
                    pass_fds=[file.fileno()],
                    start_new_session=True,
                )

    def finish(self) -> None:
        processes, self._processes = self._processes, {}
        deadline = time.monotonic() + FINISH_SECONDS
        for process in processes.values():
            assert process.stdin is not None
            # A word and not just the end of the input, which a fork of this process would hold open.
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(b"finish\n")
        for name, process in processes.items():
            try:
                if code := process.wait(max(0, deadline - time.monotonic())):
                    self._warn(f"{name}'s process ended with code {code}. All values are in {metrics_file.NAME}")
            except subprocess.TimeoutExpired:
                self._warn(f"{name} did not finish in {FINISH_SECONDS} s. All values are in {metrics_file.NAME}")
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
