"""One process splits each batch of 30 over its GPUs, or runs it whole on one device. Learns a linear map."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob

TRUE_WEIGHTS = [[1.0, -2.0, 3.0, 0.0, 0.5], [0.0, 1.0, 0.0, -1.0, 2.0]]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(5, 2)

    def forward(self, x: torch.Tensor, tell: bool = False) -> torch.Tensor:
        if tell:
            print(f"{x.device} got {len(x)} samples")
        y: torch.Tensor = self.linear(x)
        return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--strategy", choices=["data_parallel", "ddp"], default="data_parallel")
    options = parser.parse_args()

    run = ddpjob.init(seed=0, strategy=options.strategy)  # each strategy resumes the other's checkpoints

    features = torch.randn(300, 5)
    loader = DataLoader(TensorDataset(features, features @ torch.tensor(TRUE_WEIGHTS).T), batch_size=30, shuffle=True)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer, loader = run.prepare(model, optimizer, loader, global_batch_size=30)

    for _ in run.epochs(options.epochs):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x, tell=run.step == 0), y)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)

    run.export(model, "model.pt")
    if run.is_main:
        error = (model.linear.weight.detach().cpu() - torch.tensor(TRUE_WEIGHTS)).abs().max()
        print(f"after {run.step} steps, no weight is off by more than {error:.4f}")


if __name__ == "__main__":
    main()
