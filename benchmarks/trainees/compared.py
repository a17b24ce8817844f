"""Trains a workload, and times the comparisons of the replicas. Its one argument is the config, as JSON."""

import json
import sys
import time
from collections.abc import Callable

import workloads
from torch.utils.data import DataLoader

import ddpjob
from ddpjob.session.replicas import Replicas

# The first steps are always compared, and the cadence needs a few snapshots to find its interval.
WARM_UP_STEPS = 10


def timed(method: Callable[..., None], spans: list[float]) -> Callable[..., None]:
    def wrapper(*arguments: object) -> None:
        started = time.perf_counter()
        method(*arguments)
        spans.append(time.perf_counter() - started)

    return wrapper


def train(config: dict) -> None:
    offers: list[float] = []
    waits: list[float] = []
    Replicas.offer, Replicas.wait = timed(Replicas.offer, offers), timed(Replicas.wait, waits)
    run = ddpjob.init(seed=0)
    model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(dataset, batch_size))
    for x, y in run.steps(loader, WARM_UP_STEPS + config["steps"]):
        if run.step == WARM_UP_STEPS:
            offers.clear()
            waits.clear()
            started = time.perf_counter()
        run.backward(loss_of(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    if run.is_main:
        figures = {"seconds": time.perf_counter() - started, "checks": len(offers), "checking": sum(offers + waits)}
        print("FIGURES", json.dumps(figures))


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
