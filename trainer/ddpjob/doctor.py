"""The job that `ddpjob doctor` runs: checks what training needs, on every rank, and prints a line for each check."""

import ctypes
import os
import re
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.linux import gpu_host
from ddpjob.session.group import Group
from ddpjob.wire.settings import JobSettings

_MIB = 2**20
_ENOUGH_SHARED_MEMORY = 1024 * _MIB
_VISIBLE_SECONDS = 5
_PRODUCT_SECONDS = 0.3
_FEWEST_TRIES = 5


class Finding(Exception):
    """It works, but may get in the way."""


class WrongValue(Error):
    """It has computed something else than it should."""


def main() -> None:
    with tempfile.NamedTemporaryFile() as nccl_log:
        # NCCL tells which transports it has chosen only in its log.
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,P2P,SHM", NCCL_DEBUG_FILE=nccl_log.name)
        try:
            _examine(JobSettings.from_environment(), Path(nccl_log.name))
        finally:
            for warning in re.findall(r"NCCL WARN (.*)", Path(nccl_log.name).read_text(errors="replace"))[:10]:
                _say("warning", "nccl", warning)


def _examine(settings: JobSettings, nccl_log: Path) -> None:
    is_first, passed = os.environ.get("LOCAL_RANK", "0") == "0", []
    if is_first:
        passed += [_check("software", _software), _check("driver", lambda: _driver(settings))]
        passed += [_check("shared memory", _shared_memory), _check("rdma", _rdma)]
    try:
        group = Group.join(settings.gpus_per_node)
    except Error as error:
        _say("FAILED", "device", str(error))
        raise
    passed.append(_check("device", lambda: _device(group.device)))
    folder = Path(settings.output_dir or ".")
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=folder) as own:
        names = group.exchange(Path(own).name)
        if is_first:
            passed.append(_check("volume", lambda: _volume(Path(own), names)))
        passed.append(_check("all-reduce", lambda: _all_reduce(group)))
        passed.append(_check("transport", lambda: _transport(group, nccl_log)))
        failed = [rank for rank, is_well in enumerate(group.exchange(all(passed))) if not is_well]
    dist.destroy_process_group()
    if failed and group.is_main:
        raise Error(f"a check has failed on rank {', '.join(map(str, failed))}. Its line says what to do.")


def _check(name: str, look: Callable[[], str]) -> bool:
    try:
        _say("ok", name, look())
    except Finding as finding:
        _say("warning", name, str(finding))
    except (Error, OSError, RuntimeError) as error:
        _say("FAILED", name, str(error).strip().partition("\n")[0])
        return False
    return True


def _say(verdict: str, name: str, details: str) -> None:
    sys.stdout.write(f"{verdict:8}{name:15}{details}\n")


def _software() -> str:
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    nccl = f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if dist.is_nccl_available() else "no NCCL"
    return f"Python {sys.version.split()[0]}, torch {torch.__version__}, {built}, {nccl}, on {socket.gethostname()}"


def _driver(settings: JobSettings) -> str:
    file = Path("/proc/driver/nvidia/version")
    if file.exists() and (version := re.search(r"\d+\.\d+(\.\d+)?", file.read_text())):
        if not settings.gpus_per_node:
            raise Finding(f"NVIDIA {version[0]}, but no GPU is checked. Give --gpus-per-node")
        too_old = torch.version.cuda and gpu_host.why_driver_is_too_old(version[0], torch.version.cuda)
        if too_old and not torch.cuda.is_available():  # NVIDIA's compatibility package may bridge the gap
            raise Error(too_old)
        return f"NVIDIA {version[0]}"
    if settings.gpus_per_node and not torch.cuda.device_count():
        raise Error(
            "no NVIDIA driver is loaded. Check the node's driver, and that the pod's runtime class passes it on"
        )
    return "its version cannot be read" if settings.gpus_per_node else "none, and none is needed on CPUs"


def _device(device: torch.device) -> str:
    time_product(device)
    if device.type == "cpu":
        return f"CPU, {torch.get_num_threads()} thread(s)"
    free, total = torch.cuda.mem_get_info(device)
    found = f"{device}, {torch.cuda.get_device_name(device)}, {free // _MIB} of {total // _MIB} MiB free"
    if free < total / 2:
        raise Finding(f"{found}. Another process is using it")
    return found


def _shared_memory() -> str:
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        os.posix_fallocate(file.fileno(), 0, _MIB)
    free = shutil.disk_usage("/dev/shm").free
    if free < _ENOUGH_SHARED_MEMORY:
        raise Finding(f"{free // _MIB} MiB free in /dev/shm is little for NCCL and loaders. In Docker, give --shm-size")
    return f"{free // _MIB} MiB free in /dev/shm"


def _rdma() -> str:
    if not gpu_host.has_rdma_device():
        return "no device in /dev/infiniband, so none is used"
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        raise Finding("there is a device, but the image has no libibverbs. Install ibverbs-providers in it") from None
    if problem := gpu_host.why_memlock_is_low():
        raise Finding(problem)
    return "there is a device, libibverbs, and enough memory that may be locked"


def _transport(group: Group, nccl_log: Path) -> str:
    if group.size == 1:
        return "none, with one rank"
    if group.device.type == "cpu":
        return "TCP, with gloo"
    found = gpu_host.transports_in(nccl_log.read_text(errors="replace"))
    if "NET/Socket" in found and gpu_host.has_rdma_device():
        raise Finding(f"{', '.join(found)}: NCCL uses TCP, though this node has an RDMA device. Check NCCL_IB_HCA")
    return ", ".join(found) or "NCCL's log names none"


def _volume(own: Path, names: list[str]) -> str:
    """Does what a commit does."""
    started, size = time.perf_counter(), 32
    with (own / "unfinished").open("wb") as file:
        file.write(bytes(size * _MIB))
        os.fsync(file.fileno())
    speed = size / (time.perf_counter() - started)
    (own / "unfinished").rename(own / "whole")
    (own / "named").symlink_to("whole")
    found = f"{own.parent}: {shutil.disk_usage(own).free / 2**30:.1f} GiB free, written at {speed:.0f} MiB/s"
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while unseen := [rank for rank, name in enumerate(names) if not (own.parent / name).exists()]:
        if time.monotonic() > deadline:
            raise Error(f"{found}, but rank {unseen[0]}'s files are not in it. Give a ReadWriteMany claim")
        time.sleep(0.2)
    return found


def _all_reduce(group: Group) -> str:
    small, large = (statistics.median(time_all_reduce(group.device, large)) for large in (False, True))
    speeds = f"{small * 1e3:.2f} ms for 4 bytes, {large * 1e3:.1f} ms for {_large_bytes(group.device) // _MIB} MiB"
    return f"the sum over {group.size} rank(s) is right, with {dist.get_backend()}: {speeds}"


def time_product(device: torch.device) -> float:
    """The best of many tries, which other work on the same cores hardly changes. Raises WrongValue."""
    size, generator = 2048 if device.type == "cuda" else 256, torch.Generator().manual_seed(0)
    # Small whole numbers, so that the product is exact in any order of summing, and with TF32 too.
    left, right, weights = (
        torch.randint(1, 8, shape, generator=generator) for shape in ((size, size), (size, size), (size,))
    )
    expected = (left * (right * weights).sum(1)).sum(1)  # of the product's rows, found with no matrix product
    left, right = left.to(device, torch.float32), right.to(device, torch.float32)
    first = torch.mm(left, right)
    is_right = torch.equal((first.cpu().double() * weights).sum(1), expected.double())
    seconds: list[float] = []
    deadline = time.perf_counter() + _PRODUCT_SECONDS
    while is_right and (len(seconds) < _FEWEST_TRIES or time.perf_counter() < deadline):
        _wait_for(device)
        started = time.perf_counter()
        product = torch.mm(left, right)
        _wait_for(device)
        seconds.append(time.perf_counter() - started)
        is_right = torch.equal(product, first)
    if not is_right:
        raise WrongValue(f"{device} multiplies wrongly. Take its node out of service")
    return min(seconds)


def time_all_reduce(device: torch.device, large: bool) -> list[float]:
    """The seconds of each try but the first. Collective. Raises WrongValue."""
    ranks, seconds, is_right = dist.get_world_size(), [], True
    expected = ranks * (ranks + 1) // 2
    for _ in range(1 + _FEWEST_TRIES):
        tensor = torch.full((_large_bytes(device) // 4 if large else 1,), dist.get_rank() + 1.0, device=device)
        _wait_for(device)
        started = time.perf_counter()
        dist.all_reduce(tensor)
        _wait_for(device)
        seconds.append(time.perf_counter() - started)
        is_right &= bool((tensor == expected).all())
    # All ranks raise together, or the others would wait for this one.
    wrong = torch.tensor([float(not is_right)], device=device)
    dist.all_reduce(wrong, dist.ReduceOp.MAX)
    if not is_right:
        raise WrongValue(f"the sum over {ranks} rank(s) is not {expected}. Take this node out of service")
    if wrong.item():
        raise WrongValue(f"the sum over {ranks} rank(s) is wrong on another rank, whose line says so")
    return seconds[1:]


def _large_bytes(device: torch.device) -> int:
    return (64 if device.type == "cuda" else 8) * _MIB


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


if __name__ == "__main__":
    main()
