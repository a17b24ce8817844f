"""A workload under the library, with a report in every step. Its one argument is the config, as JSON."""

import json
import sys

import workloads
from torch.utils.data import DataLoader

import ddpjob


def train(config: dict) -> None:
    run = ddpjob.init(seed=0)
    model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
    loader = DataLoader(dataset, batch_size, shuffle=config["shuffle"])
    model, optimizer, loader = run.prepare(model, optimizer, loader)
    log = workloads.StepLog(config, run.rank)

    for _ in run.epochs(config["epochs"]):
        for x, y in loader:
            log.begin()
            loss = loss_of(model(x), y)
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)
            log.end(run.step + 1)
    run.export(model, "model.pt")


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
