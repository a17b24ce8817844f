"""An Accelerate script, with accumulation and a collator that masks at random."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from tqdm.auto import tqdm

import ddpjob

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(42)


def collate(samples):
    inputs, targets = default_collate(samples)
    return inputs * (torch.rand_like(inputs) > 0.1), targets


x = torch.randn(330, 6)
loader = DataLoader(TensorDataset(x, x[:, :1].cos()), batch_size=8, shuffle=True, collate_fn=collate)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

guard = ddpjob.protect(model, optimizer, scheduler)
for _ in guard(range(7)):
    for inputs, targets in tqdm(guard(loader), disable=not accelerator.is_main_process):
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

weights = accelerator.unwrap_model(model).state_dict()
torch.save(weights, os.path.join(os.environ["RESULTS"], f"rank-{accelerator.process_index}.pt"))
accelerator.end_training()
