"""On a GPU: a step, and the time from a killed worker to the next finished step. ddpjob beside torchrun.

torchrun restarts by its own means. It saves once, outside the measured steps, and maps that file from the page cache.
"""

import itertools
import statistics
import time
from typing import NamedTuple

from comparing import in_turn, parser_for, print_head, print_row, ratio, spread
from goodput import kill_worker
from launching import Launch, Step, launch

SMALL, LARGE = {"layers": 12, "width": 768, "batch": 16}, {"layers": 20, "width": 2048, "batch": 8}
CASES = {
    "small": ("135M parameters, 1 worker", {**SMALL, "workers": 1}),
    "large": ("1.1B parameters, 1 worker", {**LARGE, "workers": 1}),
    "two": ("135M parameters, 2 workers", {**SMALL, "workers": 2}),
}
# An attempt's first steps load kernels, and map the slots.
WARM_STEPS, MEASURED_STEPS = 5, 10


class Outcome(NamedTuple):
    step_seconds: list[float]
    recoveries: list[float]
    # Between an attempt's first steps, where ddpjob maps its slots and takes a snapshot.
    first_pauses: list[float]


def next_attempt(run: Launch, after: float) -> list[Step]:
    """The steps of the first worker that begins one after that moment."""
    earlier = {step.pid for step in run.steps() if step.began <= after}

    def steps() -> list[Step]:
        return [step for step in run.steps() if step.pid not in earlier]

    run.wait(lambda: len(steps()) >= WARM_STEPS + MEASURED_STEPS, "an attempt's steps")
    return steps()


def trial(system: str, kills: int, settings: dict[str, int]) -> Outcome:
    outcome = Outcome([], [], [])
    with launch(system, "", trainee="on_gpu.py", on_gpu=True, restarts=kills, **settings) as run:
        next_attempt(run, after=0)
        for _ in range(kills):
            killed_at = time.time()
            kill_worker(run, settings["workers"] - 1, not_before=0, deadline=killed_at + 60)
            steps = next_attempt(run, after=killed_at)
            run.check(steps[0].number > 1, "started over")
            outcome.recoveries.append(steps[0].ended - killed_at)
            outcome.first_pauses.append(sum(b.began - a.ended for a, b in itertools.pairwise(steps[:WARM_STEPS])))
            outcome.step_seconds.append(
                statistics.median(b.ended - a.ended for a, b in itertools.pairwise(steps[WARM_STEPS:]))
            )
    return outcome


def main() -> None:
    parser = parser_for(__doc__, repeats=1, words=list(CASES))
    parser.add_argument("--kills", type=int, default=3, help="in each launch (%(default)s)")
    options = parser.parse_args()
    print_head("Model", "Figure", "ddpjob", "torchrun", "ddpjob ÷ torchrun")
    for title, settings in (case for word, case in CASES.items() if options.only in (None, word)):
        results = in_turn(
            ["ddpjob", "torchrun"], options.repeats, lambda name, case=settings: trial(name, options.kills, case)
        )
        titles = ("A step, s", "Kill to next step, s", "Pauses in the first steps, s")
        for index, (figure, form) in enumerate(zip(titles, (".4f", ".2f", ".2f"), strict=True)):
            ours, theirs = ([value for each in outcomes for value in each[index]] for outcomes in results.values())
            share = f"{ratio(ours, theirs):.3f}" if index < 2 else ""
            print_row(title, figure, spread(ours, form), spread(theirs, form), share)


if __name__ == "__main__":
    main()
