"""A loop that changes its state outside the optimizer's step, in the ways that its arguments name for some step."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DDP(nn.Sequential(nn.Linear(16, 48), nn.BatchNorm1d(48), nn.Dropout(0.2), nn.Linear(48, 16)))
average = nn.Linear(16, 48).requires_grad_(False)
torch.manual_seed(100 + rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
weight = model.module[0].weight

guard = ddpjob.protect(model, average, optimizer)
for step in guard(range(40)):
    if f"{step}:data" in sys.argv:
        weight.data.mul_(0.5)
    if f"{step}:value" in sys.argv:
        with torch.no_grad():
            weight[0, 1] += 0.1
    if "often:shown" in sys.argv and step % 3 != 1:
        weight.data.mul_(0.999)
    if "always:hidden" in sys.argv:
        weight.data[0, 1] += 0.01
    x = torch.randn(8, 16)
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    optimizer.step()
    if f"{step}:rank-0" in sys.argv and rank == 0:
        average.weight.lerp_(weight.detach(), 0.5)

state = model.module.state_dict() | (average.state_dict() if rank == 0 else {})
torch.save(state, os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
