"""Goodput on two local workers, one of which is killed again and again: ddpjob beside each peer at its best.

loop     a plain loop: under ddpjob, torchrun with `async_save`, Ray Train and torchft
trainer  one script for Hugging Face's Trainer: under ddpjob, and under torchrun with its own checkpoints
large    the steps that a kill repeats under ddpjob, with ten times the state

Goodput is the time in steps that were kept, over wall time. It comes from the workers' own step logs, for every system
alike. Loading data, saving, recovering and steps that a restart undid all count as lost.

A peer saves at the interval that loses it the least time. A short launch measures what its saves cost, and Young's
rule gives the interval from that. ddpjob has its defaults.
"""

import itertools
import json
import math
import random
import statistics
import time
from typing import NamedTuple

import psutil

from comparing import Target, in_turn, parser_for, print_head, print_row, spread
from launching import Launch, Step, launch

SYSTEMS = {
    "loop": ("ddpjob", "torchrun", "Ray Train", "torchft"),
    "trainer": ("ddpjob", "torchrun"),
    "large": ("ddpjob",),
}
TRAINEES = {"trainer": "with_trainer.py"}
TARGETS = {"loop": Target("at least", 0.96), "trainer": Target("at least", 0.95)}
OF_BEST_PEERS_LOSS = Target("at most", 0.2)
RANKS = (0, 1)
# A step counts for at most this many usual ones. The rest is a wait for a worker that is gone.
LONGEST_STEP = 3
TRIAL_SAVE_STEPS = 15


class Outcome(NamedTuple):
    goodput: float
    kept_steps: int
    # For each kill. The step that it hits counts as one.
    repeated: list[int]
    # ddpjob's own account, which includes start-up.
    account: dict[str, float]


def best_save_steps(system: str, trainee: str | None, mib: int, interval: float) -> int:
    with launch(system, "wide", trainee, mib=mib, save_steps=TRIAL_SAVE_STEPS) as run:
        run.wait(lambda: len(run.steps()) > 5 * TRIAL_SAVE_STEPS, "five saves")
        steps = run.steps()[TRIAL_SAVE_STEPS + 1 :]
    pairs = (pair for pair in itertools.pairwise(steps) if pair[0].number % TRIAL_SAVE_STEPS == 0)
    cost = statistics.median(after.began - before.ended for before, after in pairs)
    return math.ceil(math.sqrt(2 * cost * interval) / usual_seconds(steps))


def usual_seconds(steps: list[Step]) -> float:
    return statistics.median(step.ended - step.began for step in steps)


def kill_worker(run: Launch, rank: int, not_before: float, deadline: float) -> bool:
    """Waits for a step after `not_before`, so that a system that is still recovering is not spared a kill."""
    run.wait(lambda: time.time() > deadline or any(step.began > not_before for step in run.steps(rank)[-1:]), "a step")
    if time.time() > deadline:
        return False
    worker = psutil.Process(run.steps(rank)[-1].pid)
    run.check(psutil.Process() in worker.parents(), f"process {worker.pid} is not its worker")
    worker.kill()
    return True


def kept(steps: list[Step]) -> list[Step]:
    """A step undoes all before it that have its number or a higher one."""
    standing: list[Step] = []
    for step in steps:
        while standing and standing[-1].number >= step.number:
            standing.pop()
        standing.append(step)
    return standing


def repeated_after(killed_at: float, logs: list[list[Step]]) -> int | None:
    hit = max(step.number for log in logs for step in log if step.began < killed_at)
    hit += all(step.ended < killed_at for log in logs for step in log if step.number == hit and step.began < killed_at)
    old = {step.pid for log in logs for step in log if step.began < killed_at}
    first = min(
        (step for log in logs for step in log if step.pid not in old), key=lambda step: step.began, default=None
    )
    return first and max(1, hit - first.number + 1)


def trial(system: str, trainee: str | None, seconds: float, interval: float, mib: int) -> Outcome:
    # Under ddpjob a Trainer script has the framework's default.
    save_steps = 500 if trainee else 0
    if system in ("torchrun", "Ray Train"):
        save_steps = best_save_steps(system, trainee, mib, interval)
        print(f"{system} saves every {save_steps} steps.", flush=True)
    chance, kills = random.Random(0), []
    with launch(system, "wide", trainee, mib=mib, save_steps=save_steps, restarts=1000) as run:
        end = (start := run.first_step().began) + seconds
        for index in range(int(seconds // interval)):  # near the middle, so that the last recovery is measured too
            time.sleep(max(0, start + (index + chance.uniform(0.4, 0.6)) * interval - time.time()))
            if kill_worker(run, rank=(index + 1) % 2, not_before=max(kills, default=0), deadline=end):
                kills.append(time.time())
        time.sleep(max(0, end - time.time()))
        run.check(run.process.poll() is None, "gave up")
        logs = [[step for step in run.steps(rank) if start <= step.ended <= end] for rank in RANKS]
        status = json.loads((run.folder / "status.json").read_text()) if system == "ddpjob" else {}
    steps = [step for log in logs for step in kept(log)]
    longest = LONGEST_STEP * usual_seconds(steps)
    useful = sum(min(longest, step.ended - step.began) for step in steps) / len(RANKS)
    repeated = list(filter(None, (repeated_after(moment, logs) for moment in kills)))
    return Outcome(useful / seconds, len(steps) // len(RANKS), repeated, status.get("goodput", {}))


def compare(word: str, systems: list[str], repeats: int, seconds: float, interval: float, mib: int) -> None:
    results = in_turn(systems, repeats, lambda system: trial(system, TRAINEES.get(word), seconds, interval, mib))
    goodput = {system: statistics.median(each.goodput for each in outcomes) for system, outcomes in results.items()}
    ours = goodput["ddpjob"]
    print_head(f"{word}, {mib} MiB", "Goodput", "Steps kept", "Steps repeated", "ddpjob's loss ÷ this", "Target")
    for system, outcomes in results.items():
        loss = (1 - ours) / (1 - goodput[system])
        verdict = OF_BEST_PEERS_LOSS.verdict(loss) if word == "loop" else ""
        if system == "ddpjob":
            verdict = TARGETS[word].verdict(ours, ".0%") if word in TARGETS else ""
        print_row(
            system,
            spread([each.goodput for each in outcomes], ".1%"),
            spread([each.kept_steps for each in outcomes], ".0f"),
            spread([count for each in outcomes for count in each.repeated] or [math.nan], "g"),
            f"{loss:.2f}",
            verdict,
        )
    accounts = [each.account for each in results["ddpjob"]]
    parts = [name for name in accounts[0] if name.endswith("Seconds")]
    print_head("ddpjob's `status.goodput`", *parts)
    print_row("Seconds", *(spread([each[part] for each in accounts], ".1f") for part in parts))
    print(f"\n{seconds:g} s from the first step, with a SIGKILL about every {interval:g} s, to each rank in turn.")
    print("Steps that ddpjob has repeated, for each kill:", *(n for each in results["ddpjob"] for n in each.repeated))


def main() -> None:
    parser = parser_for(__doc__, repeats=1, words=list(SYSTEMS))
    parser.add_argument("--system", action="append", help="of the peers, only this one")
    parser.add_argument("--seconds", type=float, default=300, help="from the first step (%(default)s)")
    parser.add_argument("--interval", type=float, default=30, help="seconds between kills (%(default)s)")
    parser.add_argument("--mib", type=int, default=100, help="of state (%(default)s)")
    options = parser.parse_args()
    for word in [options.only] if options.only else SYSTEMS:
        systems = [each for each in SYSTEMS[word] if each in ("ddpjob", *(options.system or [each]))]
        mib = round(options.mib * 10.24) if word == "large" else options.mib
        compare(word, systems, options.repeats, options.seconds, options.interval, mib)


if __name__ == "__main__":
    main()
