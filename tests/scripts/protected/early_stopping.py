"""An evaluation after each epoch, a plateau rule, early stopping, and the best weights at the end."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ddpjob

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
x = torch.randn(260, 6)
y = x[:, :1].tanh() + 0.5 * torch.randn(260, 1)
training, validation = TensorDataset(x[:200], y[:200]), TensorDataset(x[200:], y[200:])
sampler = DistributedSampler(training)
loader = DataLoader(training, batch_size=8, sampler=sampler)
validation_loader = DataLoader(validation, batch_size=10, sampler=DistributedSampler(validation, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1)))
torch.manual_seed(rank)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1)
best = {"loss": float("inf"), "weights": None, "bad_epochs": 0, "history": []}


@torch.no_grad()
def evaluate():
    model.eval()
    total = torch.zeros(1)
    for inputs, targets in guard(validation_loader):
        total += nn.functional.mse_loss(model(inputs), targets)
    dist.all_reduce(total)
    return total.item()


guard = ddpjob.protect(model, optimizer, scheduler, best=best)
for epoch in guard(range(100)):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, targets in guard(loader):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    loss = evaluate()
    scheduler.step(loss)
    best["history"].append(loss)
    if loss < best["loss"]:
        best.update(loss=loss, weights=copy.deepcopy(model.state_dict()), bad_epochs=0)
    else:
        best["bad_epochs"] += 1
    if best["bad_epochs"] == 6:
        break

model.load_state_dict(best["weights"])

torch.save(
    {**model.state_dict(), "history": torch.tensor(best["history"])},
    os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"),
)
dist.destroy_process_group()
