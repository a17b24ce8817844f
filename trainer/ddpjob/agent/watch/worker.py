"""The agent's record of a worker that has joined it, by sending `Hello`.

From these records the agent works out what it tells the operator: the node's progress, and how well it is protected.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ddpjob.agent.watch.pace import Pace
from ddpjob.wire.counters import Counters, Part
from ddpjob.wire.messages import Capabilities
from ddpjob.wire.protocol import Progress, Protection, Timing


@dataclass(eq=False)
class JoinedWorker:
    """Under a `command` it is no direct child of ours."""

    rank: int
    pid: int
    capabilities: Capabilities
    counters: Counters
    # Where its faulthandler writes, which works even while it is stuck in C.
    stack_file: int
    call: str = ""
    # Of the script's earlier runs. The job counts on from them, so that a later run's steps are progress too.
    steps_before: int = 0
    # Why a fault may change its result, or why it is only watched.
    inexact: str | None = None
    # By `time.monotonic`.
    left_at: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    pace: Pace = field(init=False)

    def __post_init__(self) -> None:
        self.pace = Pace(self.rank, self.counters)

    @property
    def step(self) -> int:
        return self.steps_before + self.counters.step

    @property
    def can_pause(self) -> bool:
        """Before its first loop there is no step to stop after."""
        return self.capabilities.pauses and bool(self.counters.began_at)


def protection_of(joined: Collection[JoinedWorker]) -> Protection | None:
    if not joined:
        return None
    if not (resuming := [worker for worker in joined if worker.capabilities.resumes]):
        obstacle = next((worker.inexact for worker in joined if worker.inexact), None)
        why = f", since {obstacle}" if obstacle else ". With ddpjob.protect it would resume"
        return Protection(False, f"after a fault the script starts from the top{why}")
    doubt = next((worker.inexact for worker in resuming if worker.inexact), None)
    return Protection(doubt is None, doubt or f"the script calls {resuming[0].call}")


def progress_of(joined: Iterable[JoinedWorker], former: Iterable[JoinedWorker], started_at: float) -> Progress | None:
    """None until a worker has entered a loop. `started_at` is when the attempt began here, by `time.monotonic`.

    `former` are a command's earlier programs and a script's earlier runs, whose time stays counted.
    """
    ranks = sorted((each for each in joined if each.counters.began_at), key=lambda each: each.rank)
    if not ranks:
        return None
    first, counters = ranks[0], ranks[0].counters
    earlier = [each.counters for each in former if each.rank == first.rank]
    return Progress(
        step=first.step,
        epoch=counters.epoch,
        passed_step=first.steps_before + counters.passed_step,
        metrics={name: value for worker in reversed(ranks) for name, value in worker.metrics.items()},
        total_steps=first.steps_before + counters.total_steps if counters.total_steps else None,
        step_seconds=first.pace.step_seconds,
        timing=_timing_of(first, earlier, started_at) if first.capabilities.resumes else None,
        own_times=tuple(own_time for worker in ranks if (own_time := worker.pace.own_time)),
        only_watched=not first.capabilities.resumes,
    )


def _timing_of(worker: JoinedWorker, earlier: list[Counters], started_at: float) -> Timing:
    counters = worker.counters
    counted_before = sum(each.seconds(part) for each in earlier for part in Part)
    return Timing(
        first_step=worker.steps_before + counters.first_step,
        start=max(0.0, counters.began_at / 1e9 - started_at - counted_before),
        **{part.name.lower(): sum(each.seconds(part) for each in (*earlier, counters)) for part in Part},
    )
