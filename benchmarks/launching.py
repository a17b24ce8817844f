"""Starts a trainee on local workers under one of the systems, reads its step log, and ends all that it started."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ddpjob.agent.spawn import processes
from ddpjob_operator.local.machine import visible_gpus
from environments import python_with
from ray_environment import ray_variables

TRAINEES = Path(__file__).resolve().with_name("trainees")
BIN = Path(sys.executable).parent
# Works without an install too, with trainer/ and operator/ on PYTHONPATH.
DDPJOB = [sys.executable, "-m", "ddpjob_operator"]
DEFAULTS = {"epochs": 10**6, "shuffle": True, "save_steps": 0, "restarts": 0, "workers": 2, "on_gpu": False}
PATIENCE_SECONDS = 300
# With no DNS either: c10d looks up its peers' names, and a slow name server would count against torchrun's start.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}


class Step(NamedTuple):
    number: int
    pid: int
    began: float
    ended: float


@dataclass
class Launch:
    folder: Path
    time: float
    process: subprocess.Popen

    def steps(self, rank: int = 0) -> list[Step]:
        log = self.folder / f"steps-{rank}.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [
            Step(int(step), int(pid), float(began), float(ended)) for step, pid, began, ended in map(str.split, lines)
        ]

    def wait(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.check(self.process.poll() is None and time.monotonic() < deadline, f"gave up waiting for {what}")
            time.sleep(0.25)  # seldom, since the times come from the log

    def first_step(self) -> Step:
        self.wait(self.steps, "the first step")
        return self.steps()[0]

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            sys.exit(f"{(self.folder / 'printed').read_text()[-6000:]}\n{self.process.args}: {problem}")


@contextlib.contextmanager
def launch(system: str, workload: str, trainee: str | None = None, **settings: object) -> Iterator[Launch]:
    """`trainee` is a script that runs unchanged under ddpjob and under torchrun."""
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):  # a trainee that is left behind never ends
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), {**DEFAULTS, "workload": workload, "folder": name, **settings}
        environment = {**os.environ, **ON_LOOPBACK, "OMP_NUM_THREADS": "1", "TMPDIR": name}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or a warm-up would compile nothing for later
        if system == "Ray Train":
            environment |= ray_variables(folder)
            environment.pop("RAY_ADDRESS", None)  # never an instance that runs already
        elif system == "torchrun" and config["restarts"]:
            # Or restarted workers read their dead peers' addresses from the old store.
            environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        elif system == "ddpjob" and config["on_gpu"] and len(gpus := visible_gpus()) == 1:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus * config["workers"])
        command = [*map(str, _command(system, folder, config, trainee))]
        with (folder / "printed").open("w") as printed:
            streams, now = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}, time.time()
            process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            yield Launch(folder, now, process)
        finally:
            processes.end_descendants(seconds=60)
            process.wait()


def warm_up(*systems: str) -> None:
    """An untimed launch of each, which compiles its modules and brings them into the page cache."""
    for system in systems:
        with launch(system, "regression") as run:
            run.first_step()


def _command(system: str, folder: Path, settings: dict, trainee: str | None) -> list[object]:
    config, restarts, workers = json.dumps(settings), settings["restarts"], settings["workers"]
    if system == "ddpjob":
        size = {"nodes": workers, "gpusPerNode": 1} if settings["on_gpu"] else {"workersPerNode": workers}
        spec = {"script": str(TRAINEES / (trainee or "with_ddpjob.py")), "args": [config], **size}
        manifest = {"apiVersion": "ddpjob.dev/v1", "kind": "DDPJob", "metadata": {"name": "benchmark"}}
        manifest["spec"] = {**spec, "failurePolicy": {"maxRestarts": restarts}}
        (folder / "job.json").write_text(json.dumps(manifest))
        return [*DDPJOB, "run", f"--output-dir={folder}", folder / "job.json"]
    if system == "fit":
        return [sys.executable, TRAINEES / "with_fit.py", config]
    if system == "Ray Train":
        return [python_with("ray"), TRAINEES / "with_ray.py", config]
    if system == "torchft":
        return [python_with("torchft"), TRAINEES / "with_torchft.py", config]
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    if restarts:  # only the c10d rendezvous can give each attempt a new store
        master = ("--standalone", "--local-addr=127.0.0.1")
    script = TRAINEES / (trainee or {"torchrun": "with_ddp.py", "Accelerate": "with_accelerate.py"}[system])
    return [BIN / "torchrun", f"--nproc-per-node={workers}", f"--max-restarts={restarts}", *master, script, config]
