"""Steps with next to no work in them, so that a few microseconds show. Prints each loop's step at its best."""

import itertools
import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

STEPS = 50_000
# A shared machine's speed changes for seconds at a time, by more than what is measured. So the fastest block counts.
BLOCK = 500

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
    steps = [after - before for before, after in itertools.pairwise(moments)]
    medians[name] = min(statistics.median(steps[end - BLOCK : end]) for end in range(BLOCK, STEPS, BLOCK)) / 1e3
if dist.get_rank() == 0:
    print("MEDIANS", json.dumps(medians))
dist.barrier()
dist.destroy_process_group()
