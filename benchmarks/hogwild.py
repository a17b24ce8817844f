"""Samples per second of the LSTM autoencoder: `run.hogwild`, the bare torch.multiprocessing recipe, and one process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from comparing import Target, in_turn, parser_for, print_comparison

EPOCHS, ROWS, PROCESSES = 15, 2000, 2


def train_as(system: str, log: Path) -> None:
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    import ddpjob
    from ddpjob.examples.hogwild_lstm import Autoencoder, make_rows

    run = ddpjob.init() if system == "ddpjob" else None
    dataset, model = TensorDataset(make_rows(ROWS)), Autoencoder()
    torch.optim.Adam(model.parameters())  # its first use imports much, which no process should be timed for

    def train(model: torch.nn.Module, index: int) -> None:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
        if run is not None:
            optimizer, loader = run.prepare(optimizer, DataLoader(dataset, 20, shuffle=True))
        else:
            torch.set_num_threads(1)
            shares = PROCESSES if system == "bare recipe" else 1
            loader = DataLoader(dataset, 20, sampler=DistributedSampler(dataset, shares, index))
        started = time.time()
        for _ in run.epochs(EPOCHS) if run else range(EPOCHS):
            for (batch,) in loader:
                loss = torch.nn.functional.mse_loss(model(batch), batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if run is not None:
                    run.report(loss=loss)
        with log.open("a") as file:
            print(started, time.time(), file=file)

    if run is not None:
        run.hogwild(train, model, processes=PROCESSES)
    elif system == "one process":
        train(model, 0)
    else:
        model.share_memory()
        processes = [torch.multiprocessing.Process(target=train, args=(model, index)) for index in range(PROCESSES)]
        for act in ("start", "join"):
            for process in processes:
                getattr(process, act)()


def samples_per_second(system: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        ours = [Path(sys.executable).with_name("ddpjob"), "run", "--output-dir", folder]
        command = [*(ours if system == "ddpjob" else [sys.executable]), __file__, "--as", system, log]
        subprocess.run(command, check=True, capture_output=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
        moments = list(map(float, log.read_text().split()))
    return EPOCHS * ROWS / (max(moments) - min(moments))


def main() -> None:
    options = parser_for(__doc__, repeats=5, words=[]).parse_args()
    rates = in_turn(["ddpjob", "bare recipe", "one process"], options.repeats, samples_per_second)
    targets = {"bare recipe": Target("at least", 1), "one process": Target("at least", 1.6)}
    print_comparison("Samples per second", rates, ".0f", targets)


if __name__ == "__main__":
    train_as(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--as"] else main()
