"""A script with the habits of people who train on GPUs. Each argument turns on one of them."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import ddpjob

uses = set(sys.argv[1:])
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if "cuda" in uses else "cpu")
if "cuda" in uses:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if "cuda" in uses else "gloo")
rank = dist.get_rank()
torch.backends.cudnn.enabled = "no_cudnn" not in uses


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2))
        self.rows = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.3 * ("recurrent_dropout" in uses))
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.wide = nn.Linear(128, 4096).requires_grad_("frozen" not in uses)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(4096, 2))

    def forward(self, images):
        rows = self.attention(self.rows(self.image(images))[0].float())
        return self.head(self.wide(rows.flatten(1)))


def collate(samples):
    images, labels = default_collate(samples)
    return images * (torch.rand_like(images) > 0.1), labels


torch.manual_seed(0)
x = torch.randn(96, 3, 4, 4)
dataset = TensorDataset(x, (x.mean((1, 2, 3)) > 0).long())
sampler = DistributedSampler(dataset)
options = {"pin_memory": device.type == "cuda", "num_workers": 2} if "pinned" in uses else {}
loader = DataLoader(dataset, 4, sampler=sampler, collate_fn=collate, persistent_workers="persistent" in uses, **options)
bare = Model().to(device)
if "channels_last" in uses:
    bare.image.to(memory_format=torch.channels_last)
if "sync_batch_norm" in uses:
    bare = nn.SyncBatchNorm.convert_sync_batchnorm(bare)
if "compiled" in uses:
    bare.head.compile()
average, model = copy.deepcopy(bare).requires_grad_(False), DDP(bare)
trained = [each for each in model.parameters() if each.requires_grad]
rate = torch.tensor(1e-3, device=device) if "rate_on_device" in uses else 1e-3
optimizer = torch.optim.AdamW(trained, rate, fused="fused" in uses, capturable="capturable" in uses)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48)
# The first scale is too large, so that some steps are skipped.
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**19, growth_interval=5, enabled="fp16" in uses)
half = torch.float16 if "fp16" in uses else torch.bfloat16
torch.manual_seed(100 + rank)
noise, total = torch.Generator(device).manual_seed(rank), torch.zeros((), device=device)

guard = ddpjob.protect(model, optimizer, scheduler, scaler, average, noise=noise, total=total)
for epoch in guard(range(4)):
    sampler.set_epoch(epoch)
    for images, labels in guard(loader):
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        images = images + 0.1 * torch.randn(images.shape, device=device, generator=noise)
        with torch.autocast(device.type, half, enabled=bool(uses & {"fp16", "bf16"})):
            loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        total += loss.detach()
        for mean, weight in zip(average.parameters(), bare.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)

assert not torch.is_tensor(rate) or optimizer.param_groups[0]["lr"].device == device
result = {**nn.ModuleList([bare, average]).state_dict(), "total": total}
torch.save({key: each.cpu() for key, each in result.items()}, os.path.join(os.environ["RESULTS"], f"rank-{rank}.pt"))
dist.destroy_process_group()
