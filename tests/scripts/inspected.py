"""A loop of one's own for the commands that look inside. It makes a step every 20 ms, until the file `hurry` exists.

While the file `slow-data-R` or `slow-work-R` exists, rank R's dataset or its step takes long.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ddpjob

parser = argparse.ArgumentParser()
parser.add_argument("--watched", action="store_true", help="without protect")
parser.add_argument("--steps", type=int, default=1500)
options = parser.parse_args()
output, attempt = Path(os.environ.get("DDPJOB_OUTPUT_DIR", ".")), os.environ.get("DDPJOB_ATTEMPT", 1)
dist.init_process_group("gloo")
rank = dist.get_rank()


class Rows(Dataset):
    def __len__(self):
        return 2 * options.steps

    def __getitem__(self, index):
        if (output / f"slow-data-{rank}").exists():
            time.sleep(0.1)
        return torch.randn(4)


def dawdle():
    while (output / f"stuck-{rank}").exists():
        time.sleep(0.05)
    if not (output / "hurry").exists():
        time.sleep(0.2 if (output / f"slow-work-{rank}").exists() else 0.02)


torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
guard = (lambda items: items) if options.watched else ddpjob.protect(model, optimizer)
log = (output / f"steps-{rank}.log").open("a", buffering=1)
for step, x in enumerate(guard(DataLoader(Rows(), batch_size=2)), start=1):
    dawdle()
    if (asked := output / f"break-{rank}").exists():
        asked.unlink()
        breakpoint()
    loss = (model(x) - x.sum(dim=1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if not options.watched:
        guard.report(loss=loss)
    log.write(f"{attempt} {step} {dist.get_world_size()} {os.getpid()} {time.time()}\n")
if rank == 0:
    torch.save(model.module.state_dict(), output / "model.pt")
dist.destroy_process_group()
