"""Where the transformer's step goes, under ddpjob and under torchrun. A part of peers.py.

A shared machine's speed drifts by more than the two differ. So both stay launched and take turns of a second, while
the other is stopped. Snapshots come by the clock, so the time between two steps is measured before that, undisturbed.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from comparing import Target, in_turn, print_head, print_row
from footprint import cpu_seconds
from launching import Launch, Step, launch

SYSTEMS = ("ddpjob", "torchrun")
TARGET = Target("at most", 1.01)
SETTLING_SECONDS, TURN_SECONDS, TURNS = 2, 1, 16


class Undisturbed(NamedTuple):
    """Per step."""

    between: float
    page_faults: float
    helpers_cpu: float


class Profile(NamedTuple):
    undisturbed: Undisturbed
    body: float

    @property
    def whole(self) -> float:
        return self.body + self.undisturbed.between


def processes_of(run: Launch) -> list[psutil.Process]:
    root = psutil.Process(run.process.pid)
    return [root, *root.children(recursive=True)]


def page_faults(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def stop(run: Launch) -> None:
    for process in processes_of(run):
        process.suspend()


@contextlib.contextmanager
def turn_of(run: Launch) -> Iterator[list[Step]]:
    """Afterwards, the list holds the steps that began and ended within the turn."""
    steps: list[Step] = []
    for process in reversed(processes_of(run)):  # no parent sees a stopped child
        process.resume()
    began = time.time()
    yield steps
    ended = time.time()
    stop(run)
    steps += (step for step in run.steps() if began < step.began and step.ended < ended)


def measure_undisturbed(run: Launch, seconds: float) -> Undisturbed:
    run.first_step()
    time.sleep(SETTLING_SECONDS)
    workers = {run.steps(rank)[0].pid for rank in (0, 1)}
    helpers = [process for process in processes_of(run) if process.pid not in workers]
    used, faults = sum(map(cpu_seconds, helpers)), sum(map(page_faults, workers))
    with turn_of(run) as steps:
        time.sleep(seconds)
    run.check(len(steps) > 1, "made too few steps")
    gaps = [after.began - before.ended for before, after in itertools.pairwise(steps)]
    helpers_cpu = (sum(map(cpu_seconds, helpers)) - used) / len(steps)
    faults_per_worker = (sum(map(page_faults, workers)) - faults) / len(steps) / len(workers)
    return Undisturbed(statistics.mean(gaps), faults_per_worker, helpers_cpu)


def body_in_turn(run: Launch) -> list[float]:
    with turn_of(run) as steps:
        time.sleep(TURN_SECONDS)
    return [step.ended - step.began for step in steps]


def trial(order: Sequence[str], seconds: float, trainee: str | None) -> dict[str, Profile]:
    with contextlib.ExitStack() as stack:
        runs, undisturbed = {}, {}
        for system in order:
            runs[system] = stack.enter_context(launch(system, "transformer", trainee))
            undisturbed[system] = measure_undisturbed(runs[system], seconds)
        turns = in_turn(order, TURNS, lambda system: body_in_turn(runs[system]))
        for system, run in runs.items():
            run.check(any(turns[system]), f"made no whole step within {TURN_SECONDS} s")
    return {each: Profile(undisturbed[each], statistics.mean(itertools.chain(*turns[each]))) for each in order}


def compare(repeats: int, seconds: float, trainee: str | None = None) -> None:
    trials = [trial(SYSTEMS[:: -1 if index % 2 else 1], seconds, trainee) for index in range(repeats)]
    rows = {
        "Forward, backward and the optimizer, ms": lambda each: each.body * 1000,
        "Between two steps, ms": lambda each: each.undisturbed.between * 1000,
        "The whole step, ms": lambda each: each.whole * 1000,
        "CPU time outside the workers, ms": lambda each: each.undisturbed.helpers_cpu * 1000,
        "A worker's page faults": lambda each: each.undisturbed.page_faults,
    }
    print_head(f"The transformer in turns{f' ({trainee})' if trainee else ''}, per step", *SYSTEMS, "Difference")
    for title, part in rows.items():
        ours, theirs = ([part(each[system]) for each in trials] for system in SYSTEMS)
        differences = [a - b for a, b in zip(ours, theirs, strict=True)]
        print_row(title, *(f"{statistics.mean(each):.1f}" for each in (ours, theirs)), with_error(differences, ".1f"))

    ratios = [each["ddpjob"].whole / each["torchrun"].whole for each in trials]
    print_head("ddpjob ÷ torchrun", "Range", "Target")
    print_row(
        with_error(ratios, ".3f"), f"{min(ratios):.3f} to {max(ratios):.3f}", TARGET.verdict(statistics.mean(ratios))
    )


def with_error(values: Sequence[float], form: str) -> str:
    """The mean, and its standard error."""
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{error}"
