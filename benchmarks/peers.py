"""ddpjob beside plain DDP under torchrun, Accelerate and Ray Train, on two local CPU workers of one thread each.

regression   steps per second of a linear regression on a TensorDataset, and the time from launch to its first step
crowded      the same, while four busy processes fight for the cores
transformer  step time of a small transformer on an ordinary dataset
turns        the same, with the two taking turns so that the machine's drift cancels, and where the step goes
trainer      those turns with one unchanged script for Hugging Face's Trainer
lightning    the same for Lightning
idle         what the launcher's processes cost while the workers sleep
parity       `LocalClient().fit` and Ray Train reach the same weights

ddpjob takes snapshots, serves metrics and reports the loss in every step. The peers save and report nothing.
"""

import functools
import statistics
import subprocess
import time
from typing import NamedTuple

import footprint
import step_profile
from comparing import Target, in_turn, parser_for, print_comparison, print_head, print_row
from launching import PATIENCE_SECONDS, launch, warm_up

SYSTEMS = {
    "regression": ("ddpjob", "torchrun", "Accelerate", "Ray Train"),
    "crowded": ("ddpjob", "torchrun"),
    "transformer": ("ddpjob", "torchrun"),
    "turns": ("ddpjob", "torchrun"),
    "trainer": ("ddpjob", "torchrun"),
    "lightning": ("ddpjob", "torchrun"),
    "idle": ("ddpjob", "torchrun"),
    "parity": (),  # nothing is timed
}
SETTLING_SECONDS = 2
TOLERANCE = 1e-5


class Timing(NamedTuple):
    start: float
    # The mean, so that snapshots and the turn of an epoch count.
    step: float


def time_steps(system: str, workload: str, seconds: float, busy_processes: int = 0) -> Timing:
    with launch(system, workload) as run:
        first = run.first_step()
        for _ in range(busy_processes):  # they end with the launch
            subprocess.Popen(["sh", "-c", "while :; do :; done"])
        time.sleep(SETTLING_SECONDS + seconds)

        def settled() -> list[float]:
            return [step.ended for step in run.steps() if step.ended > first.ended + SETTLING_SECONDS]

        run.wait(lambda: len(settled()) > 1, "two more steps")
        run.check(run.process.poll() is None, "ended early")
        ends = settled()
    return Timing(first.ended - run.time, (ends[-1] - ends[0]) / (len(ends) - 1))


def regression(repeats: int, seconds: float) -> None:
    results = in_turn(SYSTEMS["regression"], repeats, lambda system: time_steps(system, "regression", seconds))
    rates = {system: [1 / each.step for each in timings] for system, timings in results.items()}
    targets = {"torchrun": Target("at least", 1.2), "Accelerate": Target("at least", 1.4)}
    print_comparison("Regression, steps per second", rates, ".0f", targets)
    starts = {system: [each.start for each in timings] for system, timings in results.items()}
    print_comparison("Launch to first step, s", starts, ".2f", {"torchrun": Target("at most", 1)})
    print("\nAccelerate is launched by torchrun. Ray Train's time includes the start of a local Ray instance.")


def crowded(repeats: int, seconds: float) -> None:
    rates = in_turn(SYSTEMS["crowded"], repeats, lambda system: 1 / time_steps(system, "regression", seconds, 4).step)
    print_comparison("Regression on crowded cores, steps per second", rates, ".0f", {})


def transformer(repeats: int, seconds: float) -> None:
    results = in_turn(SYSTEMS["transformer"], repeats, lambda system: time_steps(system, "transformer", seconds))
    times = {system: [each.step * 1000 for each in timings] for system, timings in results.items()}
    print_comparison("Transformer, ms per step", times, ".1f", {"torchrun": step_profile.TARGET})
    if statistics.median(times["torchrun"]) < 100:
        print("\nThe target is meant for steps of 100 ms or more, and this machine's are shorter.")


def parity() -> None:
    import torch  # only now: it would take a share of the pages whose PSS is measured

    weights, steps = [], []
    for system in ("fit", "Ray Train"):
        # Unshuffled, both make the same global batches, though they split them over the ranks in different ways.
        with launch(system, "regression", shuffle=False, epochs=2) as run:
            run.check(run.process.wait(PATIENCE_SECONDS) == 0, "failed")
            weights.append(torch.load(run.folder / "model.pt", weights_only=True))
            steps.append(len(run.steps()))
    ours, theirs = weights
    largest = max(float((ours[key] - theirs[key]).abs().max()) for key in theirs)
    print_head("Parity", "Steps", "Largest difference in a weight", "Target")
    verdict = Target("at most", TOLERANCE).verdict(largest)
    print_row("`LocalClient().fit` and Ray Train", f"{steps[0]} and {steps[1]}", f"{largest:.1e}", verdict)
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=TOLERANCE)


def main() -> None:
    parser = parser_for(__doc__, repeats=3, words=list(SYSTEMS))
    parser.add_argument("--seconds", type=float, default=10, help="measured in each launch (%(default)s)")
    options = parser.parse_args()
    chosen = [options.only] if options.only else list(SYSTEMS)
    warm_up(*dict.fromkeys(system for word in chosen for system in SYSTEMS[word]))
    timed = {"regression": regression, "crowded": crowded, "transformer": transformer}
    timed |= {"turns": step_profile.compare, "idle": footprint.compare}
    timed |= {
        name: functools.partial(step_profile.compare, trainee=f"with_{name}.py") for name in ("trainer", "lightning")
    }
    for word, measure in timed.items():
        if word in chosen:
            # The turns have the narrowest target, so they get twice the trials.
            measure(options.repeats * (2 if word == "turns" else 1), options.seconds)
    if "parity" in chosen:
        parity()


if __name__ == "__main__":
    main()
