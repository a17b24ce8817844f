"""What the trainees have in common, so that they differ only in their framework: models, data and the step log."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


class Workload(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    dataset: Dataset
    batch_size: int
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def regression() -> Workload:
    x = torch.randn(20_000, 2)
    # Noisy, so that other batches would lead to other weights.
    y = x @ torch.tensor([[2.0], [-3.5]]) + 3.7 + torch.randn(len(x), 1)
    model = nn.Linear(2, 1)
    return Workload(model, torch.optim.SGD(model.parameters(), lr=0.01), TensorDataset(x, y), 100, nn.MSELoss())


class Windows(Dataset):
    """An ordinary dataset, which is read sample by sample."""

    def __init__(self, tokens: torch.Tensor, length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return len(self.tokens) - self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        window = self.tokens[index : index + self.length + 1]
        return window[:-1], window[1:]


def transformer() -> Workload:
    layers = (nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True) for _ in range(2))
    model = nn.Sequential(nn.Embedding(256, 256), *layers, nn.Linear(256, 256))

    def loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    dataset = Windows(torch.randint(256, (20_000,)), length=128)
    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-4), dataset, 8, loss)


def wide(mib: int) -> Workload:
    """Two square layers of float32, which with Adam's two moments make `mib` of state."""
    width = round((mib * 2**20 / (2 * 4 * 3)) ** 0.5)
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    dataset = TensorDataset(torch.randn(1024, width), torch.randn(1024, width))
    return Workload(model, torch.optim.Adam(model.parameters(), lr=1e-5), dataset, 16, nn.MSELoss())


def build(config: dict) -> Workload:
    torch.manual_seed(0)
    if config["workload"] == "wide":
        return wide(config["mib"])
    return {"regression": regression, "transformer": transformer}[config["workload"]]()


class StepLog:
    """A line for each step: its number, the worker's id, and when the loop's body began and ended."""

    def __init__(self, config: dict, rank: int) -> None:
        self._file = Path(config["folder"], f"steps-{rank}.log").open("a", buffering=1)  # noqa: SIM115
        self._pid, self._sleeps_at = os.getpid(), config.get("sleep_at_step")

    def begin(self) -> None:
        self._began = time.time()

    def end(self, step: int) -> None:
        self._file.write(f"{step} {self._pid} {self._began} {time.time()}\n")
        if step == self._sleeps_at:
            time.sleep(24 * 3600)
