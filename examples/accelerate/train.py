"""Learns y = 2*x1 - 3.5*x2 + 3.7 with Accelerate. All that it knows of ddpjob is where the output goes."""

import argparse
import os
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--global-batch-size", type=int, default=20)
options = parser.parse_args()
output = Path(os.environ.get("DDPJOB_OUTPUT_DIR", "output"))

accelerator = Accelerator()
torch.manual_seed(0)
x = torch.randn(1000, 2)
y = x @ torch.tensor([[2.0], [-3.5]]) + 3.7 + 0.1 * torch.randn(1000, 1)
loader = DataLoader(TensorDataset(x, y), batch_size=options.global_batch_size // accelerator.num_processes)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

# After a fault the script starts again from the top.
done = max((int(folder.name.removeprefix("epoch-")) for folder in output.glob("epoch-*")), default=0)
if done:
    accelerator.load_state(output / f"epoch-{done}")
    accelerator.print(f"resuming after epoch {done}")

for epoch in range(done + 1, options.epochs + 1):
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    # A kill can come in mid-write, so a checkpoint gets its name only when it is whole.
    accelerator.save_state(output / "unfinished")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (output / "unfinished").rename(output / f"epoch-{epoch}")
        shutil.rmtree(output / f"epoch-{epoch - 2}", ignore_errors=True)
    accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")

weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
print(f"rank {accelerator.process_index} of {accelerator.num_processes} has learnt {weights}")
accelerator.end_training()
