"""Checks that this machine can run a job, before anything is started."""

import errno
import fcntl
import importlib.util
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import IO

from ddpjob_operator.errors import Error
from ddpjob_operator.spec.job import JobSpec

# What a framework's scripts import, and what to install for that.
_PACKAGES = {"pytorch": ("torch", "ddpjob with its extra [trainer]"), "tensorflow": ("tensorflow", "it there")}


class CannotRun(Error):
    pass


def visible_gpus() -> list[str]:
    """Entries for CUDA_VISIBLE_DEVICES. Asks the driver's own tool, since torch takes seconds to import."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    present = [str(index) for index in range(len(re.findall(r"^GPU \d+:", listing, re.MULTILINE)))]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        if entry not in present and not entry.startswith(("GPU-", "MIG-")):
            break  # as CUDA does
        visible.append(entry)
    return visible


def check(spec: JobSpec, folder: Path) -> None:
    """`folder` is where the job would run."""
    if sys.platform != "linux":
        raise CannotRun("`ddpjob run` needs Linux. Elsewhere, run the script with python, or use the trainer image")
    if not folder.is_dir():
        raise CannotRun(f"the code folder {folder} is not a folder. Check the path")
    if spec.script is not None and not (folder / spec.script).is_file():
        raise CannotRun(f"the script {spec.script!r} is not a file in {folder}. Check its name and folder")
    package, remedy = _PACKAGES[spec.framework]
    if spec.command is None and importlib.util.find_spec(package) is None:
        raise CannotRun(f"{sys.executable} has no {package}. Install {remedy}")
    if spec.command is not None and shutil.which(spec.command[0], path=environment_for(spec).get("PATH")) is None:
        raise CannotRun(f"the command {spec.command[0]!r} was not found, or is not executable. Check its name and PATH")
    environment_for(spec)  # which refuses what only a cluster can look up
    wanted = spec.nodes * spec.gpus_per_node
    if wanted and wanted > (found := len(visible_gpus())):
        raise CannotRun(
            f"the job needs {wanted} GPU(s), and this machine has {found}. Lower --gpus-per-node or --nodes"
        )
    if (source := spec.checkpoint.init_from) is not None and not (folder / source).exists():
        raise CannotRun(f"checkpoint.initFrom is {source!r}, which is not in {folder}. Check the path")


def environment_for(spec: JobSpec) -> dict[str, str]:
    own: dict[str, str] = {}
    for variable in spec.env:
        if variable.value_from is None:
            own[variable.name] = re.sub(
                r"\$\$|\$\(([^)]*)\)",
                lambda found: "$" if found[1] is None else own.get(found[1], found[0]),
                variable.value or "",
            )
        elif variable.name in os.environ:
            own[variable.name] = os.environ[variable.name]
        else:
            raise CannotRun(
                f"env {variable.name} has valueFrom, which needs a cluster. Export it in your shell instead"
            )
    # So that `command: [torchrun, ...]` is found in a virtual environment that was not activated.
    environment = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}", **own}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        environment.setdefault(name, "lo")
    if spec.nodes > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")  # the nodes share this machine's cores
    return environment


def new_output(runs_dir: Path, name: str) -> Path:
    return runs_dir / f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def claim_output(folder: Path) -> IO[bytes]:
    """Keeps other runs out of the folder for as long as the returned file is open."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("wb")
    except OSError as error:
        raise CannotRun(f"cannot write to the output folder {folder}: {error.strerror}. Choose another one") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:  # any other error: a file system without locks
            lock.close()
            raise CannotRun(f"another `ddpjob run` is using {folder}. Wait for it, or choose another folder") from None
    return lock


def metrics_ports(host: str, first: int, count: int, required: bool) -> list[int]:
    """One for each node, from `first` on. Unless that one is `required`, any free port replaces one that is taken."""
    ports = []
    for port in range(first, first + count) if first else [0] * count:
        if (free := _bindable(host, port)) is None and (spare := _bindable(host, 0)) is None:
            raise CannotRun(f"{host!r} is not an address of this machine. Choose another --metrics-host")
        if free is None and required:
            raise CannotRun(f"port {port} is not free for metrics. Choose another --metrics-port")
        ports.append(free or spare or 0)
    return ports


def _bindable(host: str, port: int) -> int | None:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError, TypeError):
        return None
