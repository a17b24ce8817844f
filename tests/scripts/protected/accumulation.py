"""Accumulation with no_sync and a loss scaler. An epoch's last micro-batch counts towards the next epoch."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
x = torch.randn(250, 6)
dataset = TensorDataset(x, x.sum(dim=1, keepdim=True).sin())
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=5, sampler=sampler)
model = DDP(nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 1)))
torch.manual_seed(rank)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14, growth_interval=4)
ACCUMULATE = 3

guard = ddpjob.protect(model, optimizer, scaler)
for epoch in guard(range(8)):
    sampler.set_epoch(epoch)
    for index, (inputs, targets) in enumerate(guard(loader)):
        is_last = (index + 1) % ACCUMULATE == 0
        with contextlib.nullcontext() if is_last else model.no_sync():
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.mse_loss(model(inputs), targets) / ACCUMULATE
            scaler.scale(loss).backward()
        if is_last:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

torch.save(model.module.state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
