"""The baseline's script: the model of tests/scripts/trainee.py under plain DDP, with a checkpoint every second."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

output = Path(sys.argv[1])
output.mkdir(exist_ok=True)
dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
step, saved_at = 0, time.monotonic()
if (output / "state.pt").exists():
    weights, moments, step = torch.load(output / "state.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
replica = nn.parallel.DistributedDataParallel(model)
log = (output / f"steps-{dist.get_rank()}.log").open("a", buffering=1)
start_number = int(time.time() * 1000)

while True:
    x = torch.randn(4, 4)
    nn.functional.mse_loss(replica(x), x.sum(dim=1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    log.write(f"{start_number} {step} {dist.get_world_size()} {os.getpid()} {time.time()}\n")
    if dist.get_rank() == 0 and time.monotonic() > saved_at + 1:
        torch.save((model.state_dict(), optimizer.state_dict(), step), output / "state.tmp")
        (output / "state.tmp").replace(output / "state.pt")
        saved_at = time.monotonic()
    time.sleep(0.01)
