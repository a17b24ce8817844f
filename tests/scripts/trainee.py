"""A training script with all that makes a resume hard, which logs its steps and can injure itself."""

import argparse
import ctypes
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ddpjob

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4, help="of 13 steps each")
parser.add_argument("--pace", type=float, default=0, help="seconds per step, until the file `hurry` exists")
parser.add_argument("--loader-processes", type=int, default=0)
parser.add_argument("--ballast", type=int, default=0, help="MiB of state, so that a commit takes a while")
parser.add_argument("--fault", action="append", default=[], help="ATTEMPT,RANK,PLACE,STEP,KIND; * is any attempt")
options = parser.parse_args()
attempt = int(os.environ.get("DDPJOB_ATTEMPT", 1))


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(101, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = 0.01 * (torch.randn(4) + random.random() + float(numpy.random.rand()))
        return self.x[index] + noise, self.x[index].sum(dim=0, keepdim=True)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def stuck_in_c():
    ctypes.PyDLL(None).sem_init(semaphore := ctypes.create_string_buffer(64), 0, 0)
    while True:
        ctypes.PyDLL(None).sem_wait(semaphore)  # with the GIL held


def injure(kind):
    if kind == "raise":
        raise ValueError(f"bad batch on rank {run.rank}")
    if kind == "stuck":
        stuck_in_c()
    elif kind == "hog":
        hoard = []
        while True:
            hoard.append(torch.ones(2**24))
    elif kind.startswith("exit"):
        raise SystemExit(int(kind.removeprefix("exit")))
    elif kind == "kill-agent":
        os.kill(parent_of(os.getppid()), signal.SIGKILL)
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[kind])


def reach(place):
    for when, rank, where, step, kind in (fault.split(",") for fault in options.fault):
        if when in ("*", str(attempt)) and int(rank) == run.rank and where == place and run.step >= int(step):
            injure(kind)


def watch_saving():
    from ddpjob.snapshots.slots import Slot

    publish = Slot.publish

    def publish_unless_killed(slot, *arguments):
        # The end of the model is not written yet, as far as anyone can tell.
        offset, size = arguments[0].files["model.safetensors"]
        written = os.pread(slot.file, 200, offset + size - 200)
        os.pwrite(slot.file, bytes(200), offset + size - 200)
        reach("snapshot")
        os.pwrite(slot.file, written, offset + size - 200)
        publish(slot, *arguments)

    def watch_commits():
        while True:
            if any(run.output_dir.glob("checkpoints/.tmp-[1-9]*/*")):
                reach("commit")
            time.sleep(0.001)

    Slot.publish = publish_unless_killed
    threading.Thread(target=watch_commits, daemon=True).start()


run = ddpjob.init(seed=7)
if any(fault.split(",")[2] in ("snapshot", "commit") for fault in options.fault):
    watch_saving()
loader = DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=options.loader_processes)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, loader, scheduler = run.prepare(model, optimizer, loader, scheduler, global_batch_size=8)
if options.ballast:
    run.register("ballast", nn.Embedding(options.ballast, 2**18))
log = (run.output_dir / f"steps-{run.rank}.log").open("a", buffering=1)

for _ in run.epochs(options.epochs):
    for x, y in loader:
        reach("forward")
        loss = nn.functional.mse_loss(model(x), y)
        run.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss)
        if run.stepped:
            log.write(f"{attempt} {run.step + 1} {run.world_size} {os.getpid()} {time.time()}\n")
            reach("stepped")
            if options.pace and not (run.output_dir / "hurry").exists():
                time.sleep(options.pace)
    reach("before-scheduler")
    scheduler.step()
    with torch.no_grad():  # after the inner loop, and not repeatable: doing it twice or never would show
        run.unwrap(model)[0].bias.mul_(0.9)
    reach("after-scheduler")
reach("end")
run.export(model, "model.pt")
