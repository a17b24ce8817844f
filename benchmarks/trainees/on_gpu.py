"""A language model under plain DDP on a GPU: with `ddpjob.protect` in a job, and with its own resume under torchrun."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from torch import nn

VOCABULARY, LENGTH = 32_768, 1024

config = json.loads(sys.argv[1])
rank, width = int(os.environ["RANK"]), config["width"]
checkpoint = Path(config["folder"], "state.pt")
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
    os.environ["NCCL_HOSTID"] = str(rank)  # NCCL lets ranks share a GPU only if their hosts seem to differ
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

torch.manual_seed(rank)
with device:
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, norm_first=True)
        for _ in range(config["layers"])
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
log, steps = workloads.StepLog(config, rank), range(10**9)

is_job = "DDPJOB_ATTEMPT" in os.environ
if is_job:
    import ddpjob

    steps = ddpjob.protect(replica, optimizer)(steps)
elif checkpoint.exists():
    weights, moments, done = torch.load(checkpoint, map_location="cpu", mmap=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    steps = steps[done:]

for step in steps:
    log.begin()
    tokens = torch.randint(VOCABULARY, (config["batch"], LENGTH + 1), device=device)
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(replica(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # so that the log has the moment at which the GPU is done
    log.end(step + 1)
    if not is_job and rank == 0 and step == 1 and not checkpoint.exists():
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), checkpoint)
