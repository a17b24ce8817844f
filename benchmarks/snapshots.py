"""What a snapshot costs, beside a bare copy and PyTorch's `async_save`, in one process under a real agent."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ddpjob
from launching import DDPJOB

# MiB of state, and seconds of training: enough for several snapshots.
SIZES = {100: 30, 1024: 150}
SIZES_ON_GPU = {1024: 15, 4096: 45}
REPEATS = 5


def private_mib(pid: int) -> float:
    """Slots are shared memory, so this leaves them out."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def time_bare_copy(tensors: list[torch.Tensor]) -> list[float]:
    on_gpu = tensors[0].is_cuda
    copies, times = [torch.zeros(each.shape, pin_memory=on_gpu) for each in tensors], []
    for _ in range(REPEATS):
        time.sleep(1)  # as cold as a snapshot finds the caches
        started = time.perf_counter()
        for tensor in tensors:
            tensor.sum()
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times


def time_async_save(state: dict[str, object], folder: Path, on_gpu: bool) -> list[float]:
    """Until the state is copied. From a GPU it goes into pinned memory, which each save uses again."""
    options = StagingOptions(use_pinned_memory=True, use_async_staging=False)
    times, staging = [], {"async_stager": DefaultStager(options), "no_dist": True} if on_gpu else {}
    staging |= {"process_group": torch.distributed.new_group(backend="gloo")} if on_gpu else {}
    for index in range(REPEATS):
        time.sleep(1)
        started = time.perf_counter()
        future = dcp.async_save(state, checkpoint_id=folder / f"dcp-{index % 2}", **staging)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
        future.result()
    return times


def measure(mib: int, seconds: int) -> None:
    run = ddpjob.init()
    on_gpu = run.device.type == "cuda"
    # Weights and Adam's two moments, in tensors of 1 MiB, or of 4 MiB on a GPU.
    width = 1024 if on_gpu else 512
    with run.device:
        layers = [torch.nn.Linear(width, width, bias=False) for _ in range(round(mib * 2**20 / (12 * width**2)))]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, width, device=run.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model, optimizer, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(range(10**6)))

    agent = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
    readings, done = [private_mib(os.getpid()) + private_mib(agent)], threading.Event()

    def watch_memory() -> None:
        while not done.wait(0.02):
            readings.append(private_mib(os.getpid()) + private_mib(agent))

    threading.Thread(target=watch_memory).start()
    gaps, body_ended = [], time.perf_counter()
    for _ in run.steps(loader, seconds * 50):  # ends with a commit
        gaps.append((body_ended, time.perf_counter() - body_ended))
        optimizer.step()
        time.sleep(0.02)
        body_ended = time.perf_counter()
    done.set()

    with torch.no_grad():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        bare = statistics.median(time_bare_copy([*model.parameters(), *moments]))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    peer = statistics.median(time_async_save(state, run.output_dir, on_gpu))
    first, *steady = [(at, gap) for at, gap in gaps[1:] if gap > bare / 2]
    longest = max(gap for _, gap in gaps[1:])
    stall = statistics.median(gap for _, gap in steady)
    share = sum(gap for _, gap in steady) / (steady[-1][0] - first[0])
    print(
        f"| {mib} MiB | {stall * 1e3:.0f} ms (n={len(steady)}) | {bare * 1e3:.0f} ms | {stall / bare:.2f} | {peer * 1e3:.0f} ms "
        f"| {stall / peer:.2f} | {share:.2%} | {(max(readings) - readings[0]) / mib:.1%} | {longest * 1e3:.0f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--gpu", action="store_true", help="keep the state on a GPU")
    options = parser.parse_args()
    sizes = SIZES_ON_GPU if options.gpu else SIZES
    if mib := options.worker:
        measure(mib, sizes[mib])
        return
    print(
        "| State | Stall | Bare copy and sum | Ratio | `async_save` | Ratio | Of training time | Memory beyond slots | Longest stall |"
    )
    print("|---" * 9 + "|", flush=True)
    for mib in sizes:
        with tempfile.TemporaryDirectory() as folder:
            command = [*DDPJOB, "run", f"--output-dir={folder}", f"--gpus-per-node={int(options.gpu)}", __file__]
            command += [f"--worker={mib}", *["--gpu"] * options.gpu]
            done = subprocess.run(
                command, env={**os.environ, "OMP_NUM_THREADS": "1"}, stderr=subprocess.PIPE, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)


if __name__ == "__main__":
    main()
