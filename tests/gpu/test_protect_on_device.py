import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ddpjob
from support.trainee import assert_same_bits

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))


def training(folder, epochs, kind):
    """Without a folder it is plain PyTorch."""

    def train():
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else "cpu")
        if kind == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if kind == "cuda" else "gloo")
        torch.manual_seed(dist.get_rank())
        bare = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)).to(device)
        model, sampler = nn.parallel.DistributedDataParallel(bare), DistributedSampler(X)
        optimizer, scaler = torch.optim.Adam(model.parameters(), lr=0.01), torch.amp.GradScaler(kind, growth_interval=5)
        loader, total = DataLoader(X, 4, sampler=sampler), {"loss": torch.zeros((), device=device)}
        guard = ddpjob.protect(model, optimizer, scaler, total=total, output_dir=folder) if folder else iter
        # A resume would restore a plain number, and this must count the steps of one attempt.
        steps = itertools.count()
        for epoch in guard(range(epochs)):
            sampler.set_epoch(epoch)
            for x in guard(loader):
                loss = model(x.to(device)).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                total["loss"] += loss.detach()
                next(steps)
        return next(steps), {key: tensor.cpu() for key, tensor in {**bare.state_dict(), **total}.items()}

    return train


def test_a_protected_script_resumes_to_the_bits_of_the_plain_one(tmp_path, on_two_ranks, device):
    on_two_ranks(device, training(tmp_path, 2, device))
    resumed, plain = (
        on_two_ranks(device, training(tmp_path, 5, device)),
        on_two_ranks(device, training(None, 5, device)),
    )
    for (steps, state), (plain_steps, plain_state) in zip(resumed, plain, strict=True):
        assert (steps, plain_steps) == (18, 30)
        assert_same_bits(state, plain_state)
