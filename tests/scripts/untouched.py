"""A torchrun script that knows nothing of ddpjob. It trains until the file `hurry` exists in its output folder.

While the file `stall` exists, rank 1 is stuck in the first attempt. While `slow` does, that rank is slower.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(os.environ["DDPJOB_OUTPUT_DIR"])


def read_from_a_dead_disk():
    while (folder / "stall").exists() and os.environ["DDPJOB_ATTEMPT"] == "1":
        time.sleep(0.05)


dist.init_process_group("gloo")
is_rank_1 = dist.get_rank() == 1
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
is_done = torch.zeros(1)
while not is_done:
    if is_rank_1:
        read_from_a_dead_disk()
    time.sleep(0.15 if is_rank_1 and (folder / "slow").exists() else 0.05)
    optimizer.zero_grad()
    model(torch.randn(8, 1)).square().mean().backward()
    optimizer.step()
    is_done.fill_((folder / "hurry").exists())
    dist.all_reduce(is_done)
dist.destroy_process_group()
