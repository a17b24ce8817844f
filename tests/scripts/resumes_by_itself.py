"""A script that knows nothing of ddpjob, and whose own checkpoints are enough for an exact resume."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

results = Path(os.environ["RESULTS"])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 2)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
done = 0
if (results / "state.pt").exists():
    done, weights, moments = torch.load(results / "state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

for epoch in range(done, int(os.environ["EPOCHS"])):
    torch.manual_seed(2 * epoch + rank)
    for x in torch.randn(3, 8, 6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), (x[:, 0] * x[:, 1] > 0).long()).backward()
        optimizer.step()
    if rank == 0:
        torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), results / "unfinished.pt")
        (results / "unfinished.pt").replace(results / "state.pt")

torch.save(model.module.state_dict(), results / f"rank-{rank}.pt")
dist.destroy_process_group()
