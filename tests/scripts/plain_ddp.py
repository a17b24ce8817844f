"""An ordinary torchrun script, which knows nothing of ddpjob."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(8, 1)
    optimizer.zero_grad()
    # Each rank has another slope, so the mean of them is learnt only if the ranks really train together.
    torch.nn.functional.mse_loss(model(x), (rank + 1) * x).backward()
    optimizer.step()
Path(f"rank-{rank}.txt").write_text("the working directory is writable")
result = {
    "rank": rank,
    "world": dist.get_world_size(),
    "local": os.environ.get("LOCAL_WORLD_SIZE"),
    "slope": model.module.weight.item(),
    "args": sys.argv[1:],
}
sys.stdout.write(f"RESULT {json.dumps(result)}\n")  # in one write, since under torchrun the ranks share a pipe
dist.destroy_process_group()
