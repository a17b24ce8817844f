"""Times itself, for benchmarks/observing.py. The first argument says what for."""

import json
import os
import signal
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import ddpjob

run, attempt = ddpjob.init(), int(os.environ["DDPJOB_ATTEMPT"])
log = (run.output_dir / f"clock-{run.rank}.jsonl").open("a", buffering=1)


class Slow(Dataset):
    waited = 0.0

    def __len__(self):
        return 10**4

    def __getitem__(self, index):
        started = time.time()
        time.sleep(0.02)
        self.waited += time.time() - started
        return torch.ones(1)


def goodput():
    """A loader that takes 20 ms and a step that takes 50. The kill comes 15 steps after a snapshot."""
    dataset = Slow()
    model, loader = run.prepare(torch.nn.Linear(1, 1), DataLoader(dataset))
    run.register("ballast", torch.nn.Embedding(100, 2**18))
    ended, last_snapshot = time.time(), 0
    for x in run.steps(loader, 300):
        began, waited, dataset.waited = time.time(), dataset.waited, 0.0
        run.backward(model(x).mean())
        time.sleep(0.05)
        last_snapshot = run.step if began - ended - waited > 0.01 else last_snapshot
        if (attempt, run.rank) == (1, 0) and run.step > 100 and run.step == last_snapshot + 15:
            os.kill(os.getpid(), signal.SIGKILL)
        row = {"attempt": attempt, "step": run.step + 1, "asked": ended, "data": waited, "began": began}
        print(json.dumps({**row, "ended": (ended := time.time())}), file=log)
    print(json.dumps({"attempt": None, "saved": time.time()}), file=log)


def report():
    """The call alone, and whole steps with and without it, which shows what writing its line costs."""
    loss, loader = torch.ones(1, requires_grad=True).sum(), run.prepare(DataLoader(TensorDataset(torch.ones(10**6))))
    calls, steps, last = [], ([], []), time.perf_counter()
    for _ in run.steps(loader, 40_000):
        reports = run.step // 1000 % 2
        started = time.perf_counter()
        steps[reports].append(started - last)
        if reports:
            run.report(loss=loss)
            calls.append(time.perf_counter() - started)
        last = started
    print(json.dumps({"call": calls, "without": steps[0], "with": steps[1]}), file=log)


def scraped():
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
    loader = DataLoader(TensorDataset(torch.randn(10**4, 256)), 64)
    model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.001), loader)
    for (x,) in run.steps(loader, 10**9):
        loss = (model(x) - x).square().mean()
        run.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss)
        print(time.time(), file=log)


{"goodput": goodput, "report": report, "scraped": scraped}[sys.argv[1]]()
