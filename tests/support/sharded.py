"""A small training under `ddpjob.protect`, in any layout. Every rank has the same batch, so all layouts agree."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ddpjob
from support.workers import on_workers


def build(width=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 7), nn.LayerNorm(7), nn.Linear(7, 1))


def lay_out(model, layout):
    size, device = dist.get_world_size(), next(model.parameters()).device.type
    if layout == "fsdp":
        return fully_shard(model, mesh=init_device_mesh(device, (size,)))
    if layout == "hsdp":
        return fully_shard(model, mesh=init_device_mesh(device, (2, size // 2), mesh_dim_names=("copies", "shards")))
    if layout in ("tp", "2d"):
        mesh = init_device_mesh(device, (1, size) if layout == "tp" else (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return model if layout == "tp" else fully_shard(model, mesh=mesh["dp"])
    return nn.parallel.DistributedDataParallel(model)


def set_up(layout, width=12, device="cpu"):
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    model = lay_out(build(width).to(device), layout)
    if layout == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_at(model, step, device="cpu"):
    x = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).to(device)
    return (model(x) - x.sum(1, keepdim=True).sin()).square().mean()


def take_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_at(model, step, optimizer.param_groups[0]["params"][0].device).backward()
    optimizer.step()


def whole_state(model):
    state = getattr(model, "module", model).state_dict()
    return {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in state.items()}


def train(folder, layout, workers, steps, width=12, after_step=lambda *_: None, **environment):
    """Returns the whole weights, and the steps that this start has made."""

    def script():
        model, optimizer = set_up(layout, width)
        guard, made = ddpjob.protect(model, optimizer, output_dir=folder), set()
        for step in guard(range(steps)):
            take_step(model, optimizer, step)
            os.environ["MADE"] = f"{os.environ.get('MADE', '')} {step}"  # a variable would be restored
            after_step(model, guard, step)
        made.update(map(int, os.environ.get("MADE", "").split()))
        return whole_state(model), sorted(made)

    return on_workers(workers, script, **environment)[0]


def in_one_process(steps, width=12):
    model = build(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        take_step(model, optimizer, step)
    return model.state_dict()


def assert_close(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=1e-5)
