"""A DDP script whose rank 1 is held up in the first attempt, at each of the places that its arguments name in turn.

With `protect` among them it is protected. `stuck` lasts until the file `go` exists, and the others outlast the limit.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import ddpjob

HELD_SECONDS = 8
places = [place for place in sys.argv[1:] if place != "protect"]


def wait_for_a_dead_device(_):
    while not Path("go").exists():
        time.sleep(0.05)


def hold_up(place, loss):
    until = time.monotonic() + HELD_SECONDS
    if place == "stuck":
        loss.register_hook(wait_for_a_dead_device)
    elif place in ("first", "busy"):
        loss.register_hook(lambda _: time.sleep(HELD_SECONDS))
    while place == "gradients" and time.monotonic() < until:  # an evaluation that is nearly all backward passes
        score = torch.ones(1, requires_grad=True) * 2
        score.register_hook(lambda _: time.sleep(0.2))
        score.backward()
    if place == "data":
        time.sleep(HELD_SECONDS)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
guard = ddpjob.protect(model, optimizer) if "protect" in sys.argv else None
is_held = dist.get_rank() == 1 and os.environ["DDPJOB_ATTEMPT"] == "1"
schedule = {0 if place == "first" else 20 * (index + 1): place for index, place in enumerate(places)}
for step in (guard or iter)(range(20 * (len(places) + 1))):
    optimizer.zero_grad()
    loss = model(torch.ones(8, 1)).square().mean()
    place = schedule.get(step) if is_held else None
    hold_up(place, loss)
    with guard.busy(60) if place == "busy" else contextlib.nullcontext():
        loss.backward()
    optimizer.step()
dist.destroy_process_group()
