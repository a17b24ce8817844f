"""Runs a script, and kills a worker in the middle of a step. A toy counts as a large model here."""

import argparse
import math
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpjob.session import cadence, copier
from ddpjob.session.shards import snapshots
from ddpjob.snapshots.slots import Slot
from ddpjob.state import checksums, slot_memory

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--kill", action="append", default=[], help="RANK,STEPS: one for each attempt in turn")
parser.add_argument("--snapshots", action="store_true", help="a snapshot in every step, in place of a mark")
parser.add_argument("--beside", action="store_true", help="copies run beside the step on a CPU too")
parser.add_argument("--slow-slots", type=int, help="their allocation ends only after that step")
parser.add_argument("script")
options, arguments = parser.parse_known_args()
attempt, rank = int(os.environ["DDPJOB_ATTEMPT"]), int(os.environ["RANK"])
results = Path(os.environ.setdefault("RESULTS", os.environ["DDPJOB_OUTPUT_DIR"]))
victim, fatal_step = map(int, [*options.kill, *["-1,-1"] * attempt][attempt - 1].split(","))
steps, first_optimizer, may_allocate = 0, None, threading.Event()
plain_reserve, plain_transfer, plain_divide = Slot.reserve, slot_memory.SlotMemory.transfer, copier._divide


def join(name):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join()


def after_step(optimizer, *_):
    global steps, first_optimizer
    first_optimizer = first_optimizer or optimizer
    steps += optimizer is first_optimizer
    join("ddpjob-copy")  # so that the next snapshot is due
    if steps == options.slow_slots:
        may_allocate.set()
        join("ddpjob-slots")


def before_forward(*_):
    if steps == fatal_step and torch.is_grad_enabled():
        join("ddpjob-copy")
        dist.barrier()  # every rank has left its safe point
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


def reserve(slot, size):
    assert may_allocate.wait(60), "the steps have waited for the slots"
    plain_reserve(slot, size)


def transfer(memory, pairs, after=None):
    pairs = list(pairs)
    with (results / f"copied-{rank}.log").open("a") as log:
        log.write(f"{sum(view.nbytes for view, _ in pairs)} {threading.current_thread().name}\n")
    plain_transfer(memory, pairs, after)


def divide(pairs, count):
    portions = plain_divide(pairs, count)
    if int(os.environ["LOCAL_RANK"]) == 0:  # or it might have copied everything before another rank gets a core
        threading.Event().wait(0.02)
    return portions


checksums._SMALL, copier.MIN_BYTES, copier._divide = 64, 1, divide
slot_memory.SlotMemory.transfer = transfer
if options.snapshots:
    cadence.CALM_FOR_MARKS = cadence.MOST_FOR_MARKS = -1
    cadence.Cadence.note_snapshot = lambda *_: None
else:
    cadence.CALM_FOR_MARKS = cadence.MOST_FOR_MARKS = math.inf
    cadence.Cadence.note_snapshot = lambda self, *_: self.stop()
if options.beside:
    copier.BESIDE_ON = ("cpu",)
if options.slow_slots and attempt == 1:
    slot_memory.LARGE_BYTES, snapshots.LARGE_BYTES, Slot.reserve = 1, 1, reserve
register_optimizer_step_post_hook(after_step)
torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
sys.argv = [options.script, *arguments]
# As under `python`, the script's variables live until the exit. Freeing a DDP model sooner can deadlock in gloo.
variables = runpy.run_path(options.script, run_name="__main__")
