"""Goodput on two local workers, one of which is killed at fixed intervals: ddpjob beside torchrun and Ray Train.

Goodput is the time in steps that were kept, over wall time. It comes from rank 0's own step log, for every system alike.
Loading data, saving, recovering and steps that a restart undid all count as lost.

The peers restart by their own means, and write one checkpoint per interval. What a kill costs them depends on the age
of that checkpoint, so no one phase would be fair: the ages are spread evenly over the interval, the same for both.
ddpjob has its default snapshots and commits.
"""

import json
import statistics
import time
from typing import NamedTuple

import psutil

from comparing import Target, in_turn, parser_for, print_head, print_row, ratio, spread
from launching import Launch, Step, launch, warm_up

PEERS = {"torchrun": "torchrun", "ray": "Ray Train"}
TARGET = Target("at least", 0.92)


class Outcome(NamedTuple):
    from_first_step: float
    from_launch: float
    kept_steps: int
    kills: int
    # ddpjob's own account, which includes start-up.
    account: dict[str, float]


def schedule(seconds: float, interval: float) -> list[tuple[float, str]]:
    """Kills fall in the middle of the intervals, so that the last one's recovery is measured too."""
    count, events = int(seconds // interval), []
    for index in range(count):
        kill_at, age = (index + 0.5) * interval, (index + 0.5) / count * interval
        events += [(kill_at - age, "checkpoint"), (kill_at, "kill")]
    return events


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


def trial(system: str, seconds: float, interval: float, mib: int) -> Outcome:
    with launch(system, "wide", mib=mib, checkpoints=True, restarts=1000) as run:
        start = run.first_step().began
        end, kills, killed_at = start + seconds, 0, 0.0
        for offset, event in schedule(seconds, interval):
            time.sleep(max(0, start + offset - time.time()))
            if event == "checkpoint":
                (run.folder / "checkpoint-now").touch()  # only the peers look for it
            elif kill_worker(run, rank=(kills + 1) % 2, not_before=killed_at, deadline=end):
                kills, killed_at = kills + 1, time.time()
        time.sleep(max(0, end - time.time()))
        run.check(run.process.poll() is None, "gave up")
        steps = kept([step for step in run.steps() if step.ended <= end])
        status = json.loads((run.folder / "status.json").read_text()) if system == "ddpjob" else {}
    useful = sum(step.ended - step.began for step in steps)
    return Outcome(useful / seconds, useful / (end - run.time), len(steps), kills, status.get("goodput", {}))


def main() -> None:
    parser = parser_for(__doc__, repeats=1, words=["ddpjob", *PEERS])
    parser.add_argument("--seconds", type=float, default=300, help="from the first step (%(default)s)")
    parser.add_argument("--interval", type=float, default=30, help="seconds between kills (%(default)s)")
    parser.add_argument("--mib", type=int, default=100, help="of state (%(default)s)")
    options = parser.parse_args()
    systems = ["ddpjob", *(name for word, name in PEERS.items() if options.only in (None, word))]
    warm_up(*systems)
    results = in_turn(
        systems, options.repeats, lambda name: trial(name, options.seconds, options.interval, options.mib)
    )

    print_head("System", "Kills", "Steps kept", "Goodput from the first step", "From the launch", "ddpjob ÷ this")
    ours = results["ddpjob"]
    for system, outcomes in results.items():
        from_first_step, from_launch, steps, kills, _ = zip(*outcomes, strict=True)
        lead = "" if system == "ddpjob" else f"{ratio([each.from_launch for each in ours], from_launch):.2f}"
        shares = spread(from_first_step, ".1%"), spread(from_launch, ".1%")
        print_row(system, spread(kills, ".0f"), spread(steps, ".0f"), *shares, lead)
    medians = (statistics.median(getattr(each, field) for each in ours) for field in Outcome._fields[:2])
    print_row("Target", "", "", *(TARGET.verdict(median, ".0%") for median in medians), "")
    parts = [name for name in ours[0].account if name.endswith("Seconds")]
    print_head("ddpjob's `status.goodput`", *parts)
    print_row("Seconds", *(spread([each.account[part] for each in ours], ".1f") for part in parts))
    print(
        f"\n{options.seconds:g} s from the first step, with {options.mib} MiB of state and a SIGKILL every "
        f"{options.interval:g} s, to each rank in turn.\nThe peers write a checkpoint before each kill, at ages that "
        f"are spread evenly over those {options.interval:g} s."
    )


if __name__ == "__main__":
    main()
