"""Learns y = 2*x1 - 3.5*x2 + 3.7 in a script that was written for torchrun. Three lines make it recover exactly."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available() and os.environ.get("DDPJOB_GPUS_PER_NODE") != "0"
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)

    x = torch.randn(1000, 2)
    dataset = TensorDataset(x, x @ torch.tensor([[2.0], [-3.5]]) + 3.7 + 0.1 * torch.randn(1000, 1))
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=10, sampler=sampler)
    model = DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    guard = ddpjob.protect(model, optimizer)  # resumes, if it can
    for epoch in guard(range(options.epochs)):
        sampler.set_epoch(epoch)
        for x, y in guard(loader):
            loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), guard.output_dir / "model.pt")
        print("learnt", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
