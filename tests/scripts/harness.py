"""Runs a script that knows nothing of the tests. It logs the script's steps, slows them, and kills the worker."""

import argparse
import os
import pickle
import random
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

parser = argparse.ArgumentParser()
parser.add_argument("--kill", action="append", default=[], help="RANK,STEPS,LINES: one for each attempt in turn")
parser.add_argument("--in-saves", action="store_true", help="every other kill counts the lines of a sharded snapshot")
parser.add_argument("--pace", type=float, default=0, help="seconds per step, until the file `hurry` exists")
parser.add_argument("--draws", help="a folder for the random state: the first run writes it, and later ones read it")
parser.add_argument("script")
options, arguments = parser.parse_known_args()
attempt, rank = int(os.environ.get("DDPJOB_ATTEMPT", 1)), int(os.environ["RANK"])
results = Path(os.environ.setdefault("RESULTS", os.environ.get("DDPJOB_OUTPUT_DIR", ".")))
victim, steps_left, lines_left = map(int, [*options.kill, *["-1,0,0"] * attempt][attempt - 1].split(","))
saving = ("shards/snapshots.py", "shards/meetings.py", "slot_writer.py")
traced = saving if options.in_saves and attempt % 2 else options.script
if traced is saving:
    lines_left *= 20
log = (results / f"steps-{rank}.log").open("a", buffering=1)


def after_step(optimizer, *_):
    global steps_left
    if hasattr(optimizer, "optim"):  # ZeRO, whose inner optimizer has just been counted
        return
    steps_left -= 1
    step = int(next(iter(optimizer.state.values()), {}).get("step", 0))
    log.write(f"{attempt} {step} {os.environ['WORLD_SIZE']} {os.getpid()} {time.time()}\n")
    if options.pace and not (results / "hurry").exists():
        time.sleep(options.pace)


def count_lines(frame, event, _):
    global lines_left
    if not frame.f_code.co_filename.endswith(traced):
        return None
    lines_left -= event == "line" and steps_left <= 0
    if lines_left < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return count_lines


if options.draws and attempt == 1:
    file = Path(options.draws, f"start-{rank}.pickle")
    if not file.exists():
        file.write_bytes(pickle.dumps((torch.get_rng_state(), numpy.random.get_state(), random.getstate())))
    setters = torch.set_rng_state, numpy.random.set_state, random.setstate
    for set_state, state in zip(setters, pickle.loads(file.read_bytes()), strict=True):
        set_state(state)
register_optimizer_step_post_hook(after_step)
if victim == rank:
    sys.settrace(count_lines)
    os.register_at_fork(after_in_child=lambda: sys.settrace(None))
sys.argv = [options.script, *arguments]
# As under `python`, the script's variables live until the exit. Freeing a DDP model sooner can deadlock in gloo.
variables = runpy.run_path(options.script, run_name="__main__")
