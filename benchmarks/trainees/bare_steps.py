"""Steps with next to no work in them, so that a few microseconds show. Prints the median step of each loop."""

import itertools
import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

STEPS = 50_000

dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
model.weight.grad = torch.zeros(1, 1)
loops = {"range": range(STEPS), "DataLoader": DataLoader(range(STEPS), collate_fn=list)}
guard = iter
if "protect" in sys.argv:
    import ddpjob

    guard = ddpjob.protect(model, optimizer)

medians = {}
for name, source in loops.items():
    dist.barrier()
    moments = []
    for _ in guard(source):
        optimizer.step()
        moments.append(time.perf_counter_ns())
    medians[name] = statistics.median(b - a for a, b in itertools.pairwise(moments)) / 1e3
if dist.get_rank() == 0:
    print("MEDIANS", json.dumps(medians))
dist.barrier()
dist.destroy_process_group()
