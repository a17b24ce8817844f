"""Augmentation from all three random generators, in persistent loader processes."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


class Images(Dataset):
    def __init__(self):
        self.images = torch.randn(400, 1, 6, 6)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        label = int(image.mean() > 0)
        if random.random() < 0.5:
            image = image.flip(-1)
        return image * np.random.uniform(0.8, 1.2) + 0.1 * torch.randn_like(image), label


dataset = Images()
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=2, persistent_workers=True)
model = DDP(nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 2)))
torch.manual_seed(1 + rank)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

guard = ddpjob.protect(model, optimizer)
for epoch in guard(range(5)):
    sampler.set_epoch(epoch)
    for images, labels in guard(loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

torch.save(model.module.state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
