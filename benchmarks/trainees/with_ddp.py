"""A workload under plain DDP, for torchrun. Its one argument is the config, as JSON."""

import json
import sys

import torch
import torch.distributed as dist
import workloads
from torch.utils.data import DataLoader, DistributedSampler

config = json.loads(sys.argv[1])

dist.init_process_group("gloo")
model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
step, every = 0, config["save_steps"]
if every:
    from async_saving import Checkpoints

    checkpoints = Checkpoints(config["folder"], model, optimizer)
    step = checkpoints.resume()
replica = torch.nn.parallel.DistributedDataParallel(model)
sampler = DistributedSampler(dataset, shuffle=config["shuffle"])
loader = DataLoader(dataset, batch_size, sampler=sampler)
log = workloads.StepLog(config, dist.get_rank())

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
        if every and step % every == 0:
            checkpoints.save(step)
dist.destroy_process_group()
