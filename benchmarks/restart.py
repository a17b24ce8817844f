"""From a kill to the next step for an unchanged Trainer script, under ddpjob and under torchrun. About 2 minutes.

torchrun is at its best here. It restarts in place, and Trainer saves so often that a resume has next to nothing to
skip. The time ends with the first step of the new workers, even if that step repeats an earlier one.
"""

import argparse
import os
import signal
import statistics
import time

from launching import Launch, launch

TRAINEE = "unchanged_trainer.py"
SAVE_STEPS = 20


def seconds_to_next_step(run: Launch) -> float:
    # Halfway between two saves: Trainer's own resume fails on a checkpoint that a kill has cut short.
    def is_between_saves() -> bool:
        steps = run.steps()[seen:]
        return len(steps) > SAVE_STEPS and 2 <= steps[-1].number % SAVE_STEPS <= SAVE_STEPS // 2

    seen = len(run.steps())
    run.wait(is_between_saves, "a checkpoint")
    last, victim = run.steps()[-1], run.steps(rank=1)[-1].pid
    killed_at = time.time()
    os.kill(victim, signal.SIGKILL)
    run.wait(lambda: run.steps()[-1].pid != last.pid, "the restart")
    first = next(step for step in run.steps()[seen:] if step.pid != last.pid)
    run.check(first.number > last.number - SAVE_STEPS, f"went back from step {last.number} to {first.number}")
    return first.ended - killed_at


def measure(system: str, lora: bool, kills: int) -> list[float]:
    with launch(system, "gpt2", TRAINEE, restarts=kills, lora=lora, save_steps=SAVE_STEPS) as run:
        run.first_step()
        return [seconds_to_next_step(run) for _ in range(kills)]


def cell(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3, help="for each system and model")
    kills = parser.parse_args().kills
    print(f"| Kill to next step, median of {kills} | ddpjob | torchrun | Times sooner |\n|---|---|---|---|")
    for name, lora in (("`Trainer`, GPT-2", False), ("`Trainer`, GPT-2 with PEFT's LoRA", True)):
        ours, theirs = (measure(system, lora, kills) for system in ("ddpjob", "torchrun"))
        print(f"| {name} | {cell(ours)} | {cell(theirs)} | {statistics.median(theirs) / statistics.median(ours):.1f} |")


if __name__ == "__main__":
    main()
