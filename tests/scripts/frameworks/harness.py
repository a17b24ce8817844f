"""Runs a framework's script that knows nothing of the tests. It logs the steps, slows them, and ends the worker."""

import argparse
import builtins
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument(
    "--kill",
    action="append",
    default=[],
    help="RANK,EVENT,COUNT: one for each attempt in turn. An event is `step` (an optimizer's), `forward` (an "
    "embedding's), `evaluation` (the same without gradients), `save` (the framework's torch.save), or a printed line",
)
parser.add_argument("--kill-after", type=Path, help="a kill waits for this path, since commits run in the background")
parser.add_argument("--hang", action="store_true", help="the worker hangs, in place of ending")
parser.add_argument("--pace", type=float, default=0, help="seconds per step, until the file `hurry` exists")
parser.add_argument("script")
options, arguments = parser.parse_known_args()
attempt, rank = int(os.environ.get("DDPJOB_ATTEMPT", 1)), int(os.environ["RANK"])
results = Path(os.environ.setdefault("RESULTS", os.environ.get("DDPJOB_OUTPUT_DIR", ".")))
victim, fatal_event, left = [*options.kill, *["-1,,0"] * attempt][attempt - 1].split(",")
left = int(left)
log = (results / f"steps-{rank}.log").open("a", buffering=1)
plain_save, plain_print = torch.save, print


def note(event):
    global left
    if int(victim) == rank and event == fatal_event:
        left -= 1
        if not left:
            while options.kill_after and not options.kill_after.exists():
                time.sleep(0.01)
            time.sleep(3600 * options.hang)
            os._exit(9)


def after_step(optimizer, *_):
    if hasattr(optimizer, "optim"):  # ZeRO, whose inner optimizer has just been counted
        return
    step = int(next(iter(optimizer.state.values()), {}).get("step", 0))
    log.write(f"{attempt} {step} {os.environ['WORLD_SIZE']} {os.getpid()} {time.time()}\n")
    if options.pace and not (results / "hurry").exists():
        time.sleep(options.pace)
    note("step")


def before_forward(module, _):
    if isinstance(module, torch.nn.Embedding):
        note("forward" if torch.is_grad_enabled() else "evaluation")


def save(*words, **keywords):
    if not sys._getframe(1).f_globals["__name__"].startswith(("ddpjob", "__main__")):
        note("save")
    return plain_save(*words, **keywords)


def say(*words, **keywords):
    plain_print(*words, **keywords)
    if words and isinstance(words[0], str):
        note(words[0])


register_optimizer_step_post_hook(after_step)
torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
torch.save, builtins.print = save, say
sys.argv = [options.script, *arguments]
# As under `python`, the script's variables live until the exit. Freeing a DDP model sooner can deadlock in gloo.
variables = runpy.run_path(options.script, run_name="__main__")
