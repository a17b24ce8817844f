"""FSDP on two workers under a real agent, beside `torch.distributed.checkpoint`: stall, restore and memory.

The first attempt takes snapshots and a commit, lets the peer save, and kills a worker. The second is the restore.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ddpjob
from launching import DDPJOB
from snapshots import private_mib

SIZES, WORKERS, WIDTH, REPEATS = (205, 2048), 2, 1024, 5


def build(mib: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Weights and Adam's two moments come to `mib`."""
    torch.manual_seed(0)
    count = round(mib * 2**20 / (12 * WIDTH**2))
    model = fully_shard(torch.nn.Sequential(*(fully_shard(torch.nn.Linear(WIDTH, WIDTH, False)) for _ in range(count))))
    return model, torch.optim.Adam(model.parameters())


def slowest(seconds: float) -> float:
    dist.all_reduce(value := torch.tensor(seconds), dist.ReduceOp.MAX)
    return float(value)


def timed(action: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    action()
    return slowest(time.perf_counter() - started)


@contextlib.contextmanager
def memory_readings() -> Iterator[list[float]]:
    """Of this rank, and its part of the agent's. Slots are shared memory, and so are left out."""
    agent = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
    readings, done = [], threading.Event()

    def watch() -> None:
        while not readings or not done.wait(0.005):
            readings.append(private_mib(os.getpid()) + private_mib(agent) / WORKERS)

    (thread := threading.Thread(target=watch)).start()
    yield readings
    done.set()
    thread.join()
    readings.append(private_mib(os.getpid()) + private_mib(agent) / WORKERS)


def time_async_save(state: dict[str, object], folder: Path, **options: object) -> float:
    times, futures = [], []
    options["process_group"] = dist.new_group()  # its thread's collectives must not cross ours
    for _ in range(REPEATS):
        times.append(timed(lambda: futures.append(dcp.async_save(state, checkpoint_id=folder, **options))))
        futures.pop().result()
    return statistics.median(times[1:])


def train(mib: int, folder: Path) -> None:
    model, optimizer = build(mib)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    os.environ["DDPJOB_RECENT_FAULTS"] = "1000"  # so that snapshots come as often as they ever do
    guard, stalls = ddpjob.protect(model, optimizer), []
    counters = guard._session.counters
    with memory_readings() as readings:
        for _ in guard(range(10**6)):
            if (stall := slowest(counters.last_stall / 1e9)) and stall not in stalls:
                stalls.append(stall)
            if len(stalls) == REPEATS + 2:  # the first ones only begin to allocate the slots
                guard.save()
            optimizer.step()
            time.sleep(0.02)
            if slowest(float(any(folder.glob("checkpoints/step-*")))):
                break
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    kept = DefaultStager(StagingOptions(False, True, False, False))
    figures = {
        "stall": statistics.median(stalls[2 : REPEATS + 2]),
        "longest": max(stalls),
        "saving": slowest(max(readings) - readings[0]),
        "async_save": time_async_save(state, folder / "dcp"),
        "async_save kept": time_async_save(state, folder / "dcp", async_stager=kept),
    }
    (folder / f"figures-{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def restore(mib: int, folder: Path) -> None:
    model, optimizer = build(mib)
    with memory_readings() as readings:
        ours = timed(lambda: next(iter(ddpjob.protect(model, optimizer)(range(10**6))), None))
    assert len(optimizer.state) == len(list(model.parameters()))
    beyond = slowest(
        max(readings) - readings[0] - 2 * sum(each.to_local().nbytes for each in model.parameters()) / 2**20
    )

    model, optimizer = build(mib)
    state = {}
    prepare = timed(lambda: state.update(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)))
    load = timed(lambda: dcp.load(state, checkpoint_id=folder / "dcp"))
    put = timed(
        lambda: set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    )
    if dist.get_rank() == 0:
        saved, shard, whole = json.loads((folder / "figures-0.json").read_text()), mib / WORKERS, prepare + load + put
        stall, plain, kept = saved["stall"], saved["async_save"], saved["async_save kept"]
        print(
            f"| {mib} MiB | {stall * 1e3:.0f} ms | {plain * 1e3:.0f} ms ({stall / plain:.2f}) | {kept * 1e3:.0f} ms ({stall / kept:.2f}) "
            f"| {saved['longest']:.2f} s | {ours:.2f} s | {load:.2f} s ({load / ours:.1f}x) | {whole:.2f} s ({whole / ours:.1f}x) "
            f"| {saved['saving'] / shard:.1%} | {beyond / shard:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    if mib := parser.parse_args().worker:
        dist.init_process_group("gloo")
        (train if os.environ["DDPJOB_ATTEMPT"] == "1" else restore)(mib, Path(os.environ["DDPJOB_OUTPUT_DIR"]))
        return
    print(
        "| State | Stall | `async_save` | With its buffers kept | Longest stall | Restore | `load` | With `get_` and `set_state_dict` | Memory, saving | Memory, restoring |"
    )
    print("|---" * 10 + "|", flush=True)
    for mib in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            command = [*DDPJOB, "run", f"--output-dir={folder}", f"--workers-per-node={WORKERS}", __file__]
            done = subprocess.run([*command, f"--worker={mib}"], stderr=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(done.stderr)


if __name__ == "__main__":
    main()
