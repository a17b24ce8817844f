"""Epochs with a DistributedSampler and a scheduler."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
x = torch.randn(400, 6)
dataset = TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
sampler = DistributedSampler(dataset, shuffle=True)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
norm = nn.BatchNorm1d(48) if "--batch-norm" in sys.argv else nn.Identity()
model = DDP(nn.Sequential(nn.Linear(6, 48), norm, nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 2)))
torch.manual_seed(100 + rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
epochs = int(os.environ.get("EPOCHS", 6))
# A long run must still learn at its end, or a fault there would not show in the weights.
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1 + epochs // 20, gamma=0.9)

guard = ddpjob.protect(model, optimizer, scheduler)
for epoch in guard(range(epochs)):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, labels in guard(loader):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    scheduler.step()

torch.save(model.module.state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
