"""No seed at all, with a random split and an order that hangs on the hashes of strings."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset, random_split

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
columns = [int(name) for name in {str(number) for number in range(6)}]
x = torch.tensor(np.random.randn(200, 6), dtype=torch.float32)[:, columns]
training, _ = random_split(TensorDataset(x, x[:, :1] * random.random()), [160, 40])
loader = DataLoader(training, batch_size=8, shuffle=True)
model = DDP(nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

guard = ddpjob.protect(model, optimizer)
for _ in guard(range(7)):
    for inputs, targets in guard(loader):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

torch.save(model.module.state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
