"""A worker that has called `ddpjob.init`, and what its node can tell the operator from that."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ddpjob.agent.watch.pace import Pace
from ddpjob.wire.board import Board, Part
from ddpjob.wire.protocol import Progress, Timing


@dataclass(eq=False)
class Trainee:
    """Under a `command` it is no direct child of ours."""

    rank: int
    pid: int
    board: Board
    # Where its faulthandler writes, which works even while it is stuck in C.
    stack_file: int
    # By `time.monotonic`.
    left_at: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    pace: Pace = field(init=False)

    def __post_init__(self) -> None:
        self.pace = Pace(self.rank, self.board)


def progress_of(trainees: Iterable[Trainee], former: Iterable[Trainee], started_at: float) -> Progress | None:
    """None until a worker has entered a loop. `started_at` is when the attempt began here, by `time.monotonic`.

    `former` are a command's earlier programs, whose time stays counted.
    """
    ranks = sorted((each for each in trainees if each.board.can_pause), key=lambda each: each.rank)
    if not ranks:
        return None
    board, step_seconds = ranks[0].board, ranks[0].pace.step_seconds
    earlier = [each.board for each in former if each.rank == ranks[0].rank]
    return Progress(
        step=board.step,
        epoch=board.epoch,
        passed_step=board.passed_step,
        metrics={name: value for trainee in reversed(ranks) for name, value in trainee.metrics.items()},
        total_steps=board.total_steps or None,
        step_seconds=step_seconds,
        timing=Timing(
            first_step=board.first_step,
            start=max(
                0.0, board.began_at / 1e9 - started_at - sum(each.seconds(part) for each in earlier for part in Part)
            ),
            **{part.name.lower(): sum(each.seconds(part) for each in (*earlier, board)) for part in Part},
        ),
        own_times=tuple(own_time for trainee in ranks if (own_time := trainee.pace.own_time)),
    )
