"""A workload under plain DDP, for torchrun. Its one argument is the config, as JSON."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from torch.utils.data import DataLoader, DistributedSampler

config = json.loads(sys.argv[1])
checkpoint, request = Path(config["folder"], "state.pt"), Path(config["folder"], "checkpoint-now")

dist.init_process_group("gloo")
model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
step = 0
if checkpoint.exists():
    weights, moments, step = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
replica = torch.nn.parallel.DistributedDataParallel(model)
sampler = DistributedSampler(dataset, shuffle=config["shuffle"])
loader = DataLoader(dataset, batch_size, sampler=sampler)
log = workloads.StepLog(config, dist.get_rank())
saves = config["checkpoints"] and dist.get_rank() == 0

# A resume starts its epoch anew, but counts on from the checkpoint: it pays nothing to find its place in the data.
for epoch in range(step // len(loader), config["epochs"]):
    sampler.set_epoch(epoch)
    for x, y in loader:
        log.begin()
        loss_of(replica(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        log.end(step)
        if saves and request.exists():
            request.unlink()
            torch.save((model.state_dict(), optimizer.state_dict(), step), checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
dist.destroy_process_group()
