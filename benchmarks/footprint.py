"""What a launcher's processes cost while its workers sleep. A part of peers.py."""

import ctypes
import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import psutil

from comparing import Target, in_turn, print_head, print_row, ratio, spread
from launching import Launch, launch

OURS, THEIRS, WORKERS, EVERYTHING = "Agent and warm process", "Agent", "Workers", "All together"
FORK_NAMES = ("ddpjob-torchrun", "pt_elastic")  # torchrun renames itself
BY_NAME = {"ddpjob-agent": OURS, "ddpjob-warm": OURS, **dict.fromkeys(FORK_NAMES, "Forked torchrun")}
CPU_TARGET, MEMORY_TARGET = Target("under", 0.01), Target("at most", 1.6)
# Enough for the first snapshot, so that the agent holds slots.
STEPS = 200
NOTE = """
Memory leaves out the snapshot slots. PSS splits each shared page among the processes that map it, and RSS counts it in
full for each. The warm process shares most of its pages with its forks, so compare the totals too. The targets cover
the agent and the warm process. The forked torchrun and its placeholders are in every pod too, and `ddpjob run` is in
none: it stands in for the operator."""


class Cost(NamedTuple):
    cores: float
    pss: float
    rss: float


def cpu_seconds(process: psutil.Process) -> float:
    """From the process's clock, since the ticks in /proc are too coarse for a fraction of a percent."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise psutil.NoSuchProcess(process.pid)
    return time.clock_gettime(clock.value)


def mib_of(process: psutil.Process) -> tuple[float, float]:
    maps = [each for each in process.memory_maps() if "memfd:ddpjob-snapshot" not in each.path]
    return sum(each.pss for each in maps) / 2**20, sum(each.rss for each in maps) / 2**20


def role_of(process: psutil.Process, system: str, run: Launch) -> str:
    if process.pid == run.process.pid:
        return "`ddpjob run`" if system == "ddpjob" else THEIRS
    if process.pid in {run.steps(rank)[-1].pid for rank in (0, 1)}:
        return WORKERS
    if process.parent().name() in FORK_NAMES:
        return "Its placeholders"
    return BY_NAME.get(process.name(), f"Other: {process.name()}")


def trial(system: str, seconds: float) -> dict[str, Cost]:
    with launch(system, "regression", sleep_at_step=STEPS) as run:
        run.wait(lambda: all(len(run.steps(rank)) == STEPS for rank in (0, 1)), "the workers to sleep")
        time.sleep(2)  # for the last reports
        root = psutil.Process(run.process.pid)
        before = {process: cpu_seconds(process) for process in (root, *root.children(recursive=True))}
        time.sleep(seconds)
        cores = {process: (cpu_seconds(process) - used) / seconds for process, used in before.items()}
        costs = defaultdict(list)
        for process in sorted(cores, key=psutil.Process.create_time):
            costs[role_of(process, system, run)].append(Cost(cores[process], *mib_of(process)))
    costs[EVERYTHING] = [cost for group in costs.values() for cost in group]
    return {role: Cost(*map(sum, zip(*group, strict=True))) for role, group in costs.items()}


def compare(repeats: int, seconds: float) -> None:
    results = in_turn(("ddpjob", "torchrun"), repeats, lambda system: trial(system, seconds))

    def figures(system: str, role: str, field: str) -> list[float]:
        return [getattr(costs[role], field) for costs in results[system] if role in costs]

    print_head("System", "Idle processes", "Of a core", "PSS, MiB", "RSS, MiB")
    for system, trials in results.items():
        for role in dict.fromkeys(role for costs in trials for role in costs):
            cores, pss, rss = (figures(system, role, field) for field in Cost._fields)
            print_row(system, role, spread(cores, ".2%"), spread(pss, ".0f"), spread(rss, ".0f"))

    print_head("Idle", "Figure", "Target")
    cores = statistics.median(figures("ddpjob", OURS, "cores"))
    print_row(f"{OURS}, of a core", f"{cores:.2%}", CPU_TARGET.verdict(cores, ".0%"))
    for field in ("pss", "rss"):
        share = ratio(figures("ddpjob", OURS, field), figures("torchrun", THEIRS, field))
        verdict = MEMORY_TARGET.verdict(share) if field == "pss" else ""
        print_row(f"{OURS} ÷ torchrun's agent, {field.upper()}", f"{share:.2f}", verdict)
    share = ratio(figures("ddpjob", EVERYTHING, "pss"), figures("torchrun", EVERYTHING, "pss"))
    print_row("All of ddpjob's processes ÷ all of torchrun's, PSS", f"{share:.2f}", "")
    print(NOTE, flush=True)
