"""A workload under Accelerate. torchrun starts it, since `accelerate launch` needs MPI for several CPU workers."""

import json
import sys

import workloads
from accelerate import Accelerator
from torch.utils.data import DataLoader

config = json.loads(sys.argv[1])

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2, "Accelerate would train separate copies"
model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
loader = DataLoader(dataset, batch_size, shuffle=config["shuffle"])
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
log = workloads.StepLog(config, accelerator.process_index)

step = 0
for _ in range(config["epochs"]):
    for x, y in loader:
        log.begin()
        accelerator.backward(loss_of(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        log.end(step)
accelerator.end_training()
