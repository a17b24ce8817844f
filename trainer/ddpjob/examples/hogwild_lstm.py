"""An LSTM autoencoder under Hogwild: several processes update one shared model, without locks."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob


class Autoencoder(nn.Module):
    def __init__(self, inputs: int = 300, hidden: int = 100) -> None:
        super().__init__()
        self.encoder = nn.LSTM(inputs, hidden, batch_first=True)
        self.decoder = nn.LSTM(hidden, inputs, batch_first=True)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        code, _ = self.encoder(rows.unsqueeze(1))
        rebuilt: torch.Tensor = self.decoder(code)[0]
        return rebuilt.squeeze(1)


def make_rows(count: int = 2000) -> torch.Tensor:
    """300 columns that follow from 10 hidden causes, so that a code of 100 can hold them."""
    return 0.5 * torch.tanh(torch.randn(count, 10) @ torch.randn(10, 300) / 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    run = ddpjob.init(seed=0)
    rows, model = make_rows(), Autoencoder()

    def train(model: nn.Module, index: int) -> None:
        loader = DataLoader(TensorDataset(rows), batch_size=20, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
        optimizer, loader = run.prepare(optimizer, loader)  # this process's share of the rows, and its own state
        for _ in run.epochs(options.epochs):
            for (batch,) in loader:
                loss = nn.functional.mse_loss(model(batch), batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.report(loss=loss)

    run.hogwild(train, model, processes=options.processes)

    with torch.no_grad():
        unexplained = nn.functional.mse_loss(model(rows), rows) / rows.var()
    run.report(unexplained=unexplained)
    run.export(model, "model.pt")
    print(f"after {run.step} steps, the autoencoder explains {1 - unexplained:.1%} of the variance")


if __name__ == "__main__":
    main()
