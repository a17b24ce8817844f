"""A GAN: two models and two optimizers. The generator steps after every second batch."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
dataset = TensorDataset(torch.randn(320, 2, generator=torch.Generator().manual_seed(0)) * 0.3 + 2)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
generator = DDP(nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)))
critic = DDP(nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(16, 1)))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=0.002, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.002, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()

guard = ddpjob.protect(generator, critic, generator_optimizer, critic_optimizer)
for epoch in guard(range(6)):
    sampler.set_epoch(epoch)
    for index, (real,) in guard(enumerate(loader)):
        ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)
        critic.zero_grad()
        criterion(critic(real), ones).backward()
        fake = generator(torch.randn(len(real), 4))
        criterion(critic(fake.detach()), zeros).backward()
        critic_optimizer.step()

        criterion(critic(fake), ones).backward()
        if index % 2 == 1:
            generator_optimizer.step()
            generator.zero_grad()

torch.save(nn.ModuleList([generator, critic]).state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
