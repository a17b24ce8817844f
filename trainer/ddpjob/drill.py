"""The job that `ddpjob doctor --full` trains twice: once in peace, and once through a killed worker and a lost pod.

Rank 0 prints the time of each step, and at the end a checksum of the model. Dropout, shuffled data and Adam make that
depend on every kind of state that a resume must restore.
"""

import argparse
import hashlib
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob
from ddpjob.session.group import Group
from ddpjob.state.layout import as_bytes
from ddpjob.wire.settings import JobSettings

_EPOCHS, _STEPS_PER_EPOCH, _BATCH, _WIDTH = 6, 40, 16, 128
_KILL_STEP = 50
# From this step on, the second attempt is slow, so that it is still running when the command deletes its pod.
_SLOW_STEP, _SLOW_SECONDS = 90, 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", action="store_true")
    has_faults, settings = parser.parse_args().faults, JobSettings.from_environment()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    group = Group.join(settings.gpus_per_node)

    torch.manual_seed(0)
    inputs = torch.randn(_STEPS_PER_EPOCH * _BATCH * group.size, _WIDTH)
    dataset = TensorDataset(inputs, inputs.roll(1, dims=1))
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = DataLoader(dataset, _BATCH, sampler=sampler)
    layers = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(_WIDTH, _WIDTH))
    model = DistributedDataParallel(layers.to(group.device))
    optimizer = torch.optim.AdamW(model.parameters())

    guard = ddpjob.protect(model, optimizer)
    for epoch in guard(range(_EPOCHS)):
        sampler.set_epoch(epoch)
        for x, y in guard(loader):
            step = guard.step + 1
            loss = nn.functional.mse_loss(model(x.to(group.device)), y.to(group.device))
            if has_faults and (settings.attempt, step, group.rank) == (1, _KILL_STEP, group.size - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if has_faults and settings.attempt == 2 and step >= _SLOW_STEP:
                time.sleep(_SLOW_SECONDS)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            value = loss.item()  # which waits for the device, so that the time is right
            if group.is_main:
                print(f"drill: attempt {settings.attempt} step {step} at {time.time():.3f} with loss {value:.4f}")

    if group.is_main:
        print(f"drill: checksum {checksum_of(model)}")
    dist.destroy_process_group()


def checksum_of(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(as_bytes(weights.view(torch.uint8))).hexdigest()[:16]


if __name__ == "__main__":
    main()
