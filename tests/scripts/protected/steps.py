"""One loop over steps, which draws its batches with torch.randint."""

import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(1337 + rank)
text = torch.arange(3000) ** 2 % 23
model = DDP(nn.Sequential(nn.Embedding(23, 16), nn.Dropout(0.1), nn.Linear(16, 23)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def get_batch():
    starts = torch.randint(len(text) - 9, (4,))
    return torch.stack([text[i : i + 8] for i in starts]), torch.stack([text[i + 1 : i + 9] for i in starts])


guard = ddpjob.protect(model, optimizer)
for step in guard(range(150)):
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * min((step + 1) / 10, 0.5 + 0.5 * math.cos(math.pi * step / 150))
    inputs, targets = get_batch()
    loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

torch.save(model.module.state_dict(), os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
