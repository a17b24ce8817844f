"""A model that is sharded as the first argument says. Its shapes divide evenly only where torch needs that."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob

layout = sys.argv[1]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(320, 7)
dataset = TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
blocks = [nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 7), nn.Dropout(0.1)) for _ in range(size)]
model = nn.Sequential(*blocks[:2], nn.LayerNorm(7), nn.Linear(7, 2))
# Ranks that work on one batch together have the same place among the replicas.
replica, replicas = rank, size

if layout in ("tp", "2d"):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    replicas = 1 if layout == "tp" else size // 2
    mesh = init_device_mesh("cpu", (replicas, size // replicas), mesh_dim_names=("dp", "tp"))
    replica = mesh["dp"].get_local_rank()
    for block in blocks[:2]:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    mesh = mesh["dp"]
elif layout == "hsdp":
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
else:
    mesh = init_device_mesh("cpu", (size,))
if layout in ("fsdp", "hsdp", "2d"):
    for module in (*blocks[:2], model):
        fully_shard(module, mesh=mesh)
if layout == "pipeline":
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, replica, replicas = blocks[rank], 0, 1  # all stages have the same names and shapes
    example = torch.empty(4, 7, requires_grad=True)
    stage = PipelineStage(model, rank, size, torch.device("cpu"), input_args=example, output_args=example)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.cross_entropy)
if layout == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.95)
sampler = DistributedSampler(dataset, replicas, replica)
loader = DataLoader(dataset, batch_size=8, sampler=sampler)
torch.manual_seed(100 + replica)

guard = ddpjob.protect(model, optimizer, scheduler)
for epoch in guard(range(int(os.environ.get("EPOCHS", 2)) * replicas)):
    sampler.set_epoch(epoch)
    for inputs, labels in guard(loader):
        optimizer.zero_grad()
        if layout != "pipeline":
            nn.functional.cross_entropy(model(inputs), labels).backward()
        elif rank == 0:
            schedule.step(inputs.requires_grad_())
        else:
            schedule.step(target=labels)
        if layout in ("fsdp", "hsdp"):
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    scheduler.step()

own = {key: each.to_local() if isinstance(each, DTensor) else each for key, each in model.state_dict().items()}
torch.save(own, os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.barrier()
dist.destroy_process_group()
