"""From `kubectl apply` to the first step on kind: ddpjob beside an Indexed Job with torchrun. Needs `make cluster`.

Both run 2 pods of the same image, which the nodes have already. The target holds against the faster of torchrun's static
and c10d rendezvous.
"""

import statistics

from comparing import Target, in_turn, parser_for, print_comparison
from kind_jobs import training

BASELINES = ("static", "c10d")
TARGET = Target("at most", 1.15)


def trial(system: str) -> float:
    with training(system) as (job, applied_at):
        return job.steps()[0].time - applied_at  # kind's nodes have this machine's clock


def main() -> None:
    options = parser_for(__doc__, repeats=3, words=BASELINES).parse_args()
    baselines = [options.only] if options.only else BASELINES
    times = in_turn(("ddpjob", *baselines), options.repeats, trial)
    theirs = {f"Indexed Job, {baseline} rendezvous": times[baseline] for baseline in baselines}
    faster = min(theirs, key=lambda name: statistics.median(theirs[name]))
    print_comparison("Apply to first step, s", {"ddpjob": times["ddpjob"], **theirs}, ".2f", {faster: TARGET})


if __name__ == "__main__":
    main()
