"""Learns y = 2*x1 - 3.5*x2 + 3.7, exports the model, loads the export and predicts."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=10, help="per worker")
    parser.add_argument("--lr", type=float, default=0.03)
    options = parser.parse_args()

    run = ddpjob.init(seed=0)

    features = torch.randn(1000, 2)
    targets = features @ torch.tensor([[2.0], [-3.5]]) + 3.7 + 0.01 * torch.randn(1000, 1)
    loader = DataLoader(TensorDataset(features, targets), batch_size=options.batch_size, shuffle=True)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
    model, optimizer, loader = run.prepare(model, optimizer, loader)

    for epoch in run.epochs(options.epochs):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)
        run.log.info("epoch %d: step %d, loss %.6f", epoch + 1, run.step, loss.item())

    path = run.export(model, "model.pt")

    if run.is_main:
        trained = nn.Linear(2, 1).requires_grad_(False)
        trained.load_state_dict(torch.load(path, weights_only=True))
        w1, w2 = trained.weight[0].tolist()
        print(f"trained on {run.world_size} worker(s), exported to {path}")
        print(f"weights: w1={w1:.4f} w2={w2:.4f} b={trained.bias.item():.4f} (true: 2, -3.5, 3.7)")
        print(f"prediction for x=(1, 2): {trained(torch.tensor([1.0, 2.0])).item():.4f} (true: -1.3)")


if __name__ == "__main__":
    main()
