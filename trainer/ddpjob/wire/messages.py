"""The messages between a worker and its agent. They travel over a Unix socket (`channel.py`)."""

from dataclasses import dataclass

from ddpjob.wire.channel import Message
from ddpjob.wire.protocol import Checkpoint


@dataclass(frozen=True)
class Placeholder(Message):
    """torchrun has started a stand-in for a rank, whose environment the worker is to get."""


@dataclass(frozen=True)
class Capabilities:
    """What a worker can do besides counting steps, which every worker that says hello does."""

    # It carries on where an earlier attempt has saved. So a crash that brings no new step will come again.
    resumes: bool = False
    # It can stop between two steps. Otherwise a planned stop sends it SIGTERM.
    pauses: bool = False


@dataclass(frozen=True)
class Hello(Message):
    # None from a worker that is only watched.
    output_dir: str | None
    rank: int
    capabilities: Capabilities
    # The script's way in, such as "ddpjob.protect".
    call: str = ""
    # Of the runs that the script has ended before this one.
    steps_before: int = 0


@dataclass(frozen=True)
class NodeDoor:
    """Where an agent takes copies of sharded snapshots, and gives out ranges of those that it holds."""

    host: str
    port: int
    token: str


@dataclass(frozen=True)
class HeldShare:
    """One rank's share of a sharded snapshot, which an agent has in memory."""

    # The slot's.
    label: str
    # Of the rank's two slots.
    index: int
    # It came from another node.
    is_copy: bool


@dataclass(frozen=True)
class Welcome(Message):
    """Comes with the files of the worker's counters, of its stack, and of the node's slots."""

    # The first is to dump the main thread's stack, and the second every thread's.
    dump_signals: tuple[int, ...]
    held: tuple[HeldShare, ...] = ()
    door: NodeDoor | None = None
    # A folder that the worker can write to, and the agent can read.
    scratch_dir: str = ""


@dataclass(frozen=True)
class OpenShards(Message):
    """Asks for the two slots of a rank whose state is sharded."""

    local_rank: int


@dataclass(frozen=True)
class ShardsOpened(Message):
    """Comes with the files of those slots."""

    door: NodeDoor
    # What the agent has allocated for another node's copies.
    copy_bytes: int


@dataclass(frozen=True)
class SendCopies(Message):
    """Names the node that keeps this one's copies in this attempt."""

    door: NodeDoor


@dataclass(frozen=True)
class CommitShares(Message):
    """The attempt resumes from this sharded snapshot, which has no checkpoint yet."""

    set_id: str
    ranks: list[int]


@dataclass(frozen=True)
class Inexact(Message):
    """The worker resumes, but not to the same bits. Or it says why it is only watched."""

    reason: str


@dataclass(frozen=True)
class Reported(Message):
    values: dict[str, float]


@dataclass(frozen=True)
class Recording(Message):
    """Asks for the pipe that takes the lines of metrics.jsonl."""

    folder: str
    # Where the attempt resumes, and the lines that its snapshot carried.
    step: int
    carried: str
    trackers: list[str]
    # Rank 0's own, in which the trackers run.
    python: str
    environment: dict[str, str]


@dataclass(frozen=True)
class FlushLines(Message):
    """Answered once all that the pipe holds is in metrics.jsonl."""


@dataclass(frozen=True)
class OpenRescue(Message):
    """Answered with the node's board, its marks, and the line on which the agent asks for a rescue."""


@dataclass(frozen=True)
class StartCommit(Message):
    """The worker has pinned a slot."""


@dataclass(frozen=True)
class VolumeReport(Message):
    """The worker has written to the volume itself, or refuses to save."""

    problem: str | None
    last: Checkpoint | None


@dataclass(frozen=True)
class Paused(Message):
    """The worker has saved for a planned stop, and waits to be killed."""


@dataclass(frozen=True)
class Failing(Message):
    """Why a worker is about to exit."""

    rank: int
    code: int
    time: float
    # A traceback, and its exception in one line.
    message: str
    exception: str | None
    # A restart cannot cure it.
    fatal: bool


@dataclass(frozen=True)
class Done(Message):
    """The agent's answer where it has nothing more to say."""


@dataclass(frozen=True)
class KeepQuiet(Done):
    """Answers `Failing`. The traceback only tells of another rank's fault, and would bury that rank's own."""


@dataclass(frozen=True)
class AtBreakpoint(Message):
    """It holds until the sender hangs up. Without `has_visitor`, `Done` answers with a visitor's connection."""

    rank: int
    place: str
    has_visitor: bool


@dataclass(frozen=True)
class Profiled(Message):
    """Answers `Counters.profile_steps`. See `visits.Trace`."""

    path: str = ""
    first_step: int = 0
    steps: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    problem: str | None = None


@dataclass(frozen=True)
class Gone(Message):
    """Never sent: it stands for a caller that has hung up."""
