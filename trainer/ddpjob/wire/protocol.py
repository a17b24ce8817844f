"""What agent and operator say to each other.

An agent posts its whole state, and the answer is the whole of what it should be doing. Neither side relies on having
heard an earlier message, so either may restart, and a repeated message changes nothing.

Running jobs keep their agents through an operator upgrade. So within one VERSION a new field needs a default, and
unknown fields are ignored.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ddpjob.wire.codec import MalformedMessage as MalformedMessage
from ddpjob.wire.codec import decode as decode
from ddpjob.wire.codec import encode as encode

VERSION = 1
SYNC_PATH = f"/v{VERSION}/sync"
CONFIG_VARIABLE = "DDPJOB_AGENT_CONFIG"
ADDRESS_VARIABLE = "DDPJOB_AGENT_ADDRESS"
# Where a pod runs. A node's copies of sharded snapshots go to another zone, or else to another machine.
ZONE_VARIABLE, MACHINE_VARIABLE = "DDPJOB_ZONE", "DDPJOB_MACHINE"
METRICS_PORT = 9464
# The operator holds a call for at most this long, so calls double as heartbeats.
POLL_SECONDS = 2.0
# How long a neighbour leaves an agent's pings unanswered, before the agent tells the operator.
UNANSWERED_SECONDS = 3.0
# How long ranks may go on after a broken connection, so that the rank that broke it can say why.
BLAME_SECONDS = 3.0
MAX_MESSAGE_CHARACTERS = 4000
MAX_REPORTED_NAMES = 64
# Of an agent whose job is not done. A pod that exits with 0 has Succeeded, and Kueue would take no replacement for it.
STOPPED_EXIT_CODE = 143
# A line of its own in an agent's output, whenever another rank speaks, and again after this many lines.
SPEAKER_LINE = "==> {} <=="
SPEAKER_EVERY_LINES = 100


def python_program(module: str, first: str = "pass") -> str:
    """For `python -c`, to run a module's `main`. With -m, a file in the working directory could shadow an import."""
    return f"import sys; sys.path[:] = filter(None, sys.path); {first}; from {module} import main; main()"


# An agent's first statement. PID 1 gets no signal that it has no handler for, so a pod that is deleted during the
# agent's imports would keep its GPUs for the whole grace period.
EXIT_ON_SIGTERM = f"import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit({STOPPED_EXIT_CODE}))"
AGENT_PROGRAM = python_program("ddpjob.agent.main", first=EXIT_ON_SIGTERM)


@dataclass(frozen=True)
class AgentConfig:
    """What an agent is started with. The arguments of the job's program follow on the agent's command line."""

    job: str
    job_uid: str
    rendezvous_url: str
    entry: Literal["script", "module", "command"]
    target: str
    workers_per_node: int
    gpus_per_node: int
    warm_start: bool
    output_dir: str
    init_from: str | None
    every_seconds: int
    every_steps: int
    keep: int
    save_timeout_seconds: int
    metrics_host: str = ""
    metrics_port: int = METRICS_PORT
    # A pod reads a token that rotates from this file. Without one, the token is the first line of standard input,
    # and the end of that input tells the agent that `ddpjob run` is gone.
    token_file: str | None = None
    # In PEM. The only authority that an https rendezvous is trusted by.
    certificate_authority: str | None = None
    code_dir: str | None = None
    # With this, the files in `code_dir` are the parts of one archive.
    archive_sha256: str | None = None
    requirements: str | None = None
    scratch_dir: str | None = None
    # Put SPEAKER_LINE into the output.
    names_speakers: bool = False
    framework: Literal["pytorch", "tensorflow"] = "pytorch"
    protect: Literal["auto", "off"] = "auto"
    # With this, `output_dir` is the node's own, and is mirrored there.
    output_uri: str | None = None
    # The job has had an attempt, so its bucket has worked before.
    has_run: bool = False
    from_step: int | None = None
    # Where the agent listens for visitors.
    visitors_socket: str | None = None

    @property
    def observes(self) -> bool:
        """The agent starts the workers itself, so it can seed them and count their steps."""
        return self.protect == "auto" and self.uses_torchrun

    @property
    def uses_torchrun(self) -> bool:
        """Otherwise a node starts one process, and its warm process needs no torch."""
        return self.framework == "pytorch" and self.entry != "command"


@dataclass(frozen=True)
class Failure:
    reason: str
    # One line.
    summary: str
    message: str
    time: float
    rank: int | None = None
    exit_code: int | None = None
    # It looks like the effect of another rank's fault: a broken connection, or a wait in a collective.
    collateral: bool = False
    # A restart cannot cure it.
    fatal: bool = False
    # For an exception, the steps that its rank had finished. None where steps are not counted.
    step: int | None = None


def first_of(failures: Iterable[Failure]) -> Failure | None:
    """The first cause of a fault. A rank's own error comes before a broken connection, and then the earliest."""
    return min(failures, key=lambda failure: (failure.collateral, failure.time), default=None)


@dataclass(frozen=True)
class Timing:
    """One attempt's time on a node's first rank, in seconds. All are durations, so no two clocks must agree."""

    first_step: int
    # From the attempt's start on that node to the first loop.
    start: float
    useful: float
    data: float
    snapshot: float
    repeated: float


@dataclass(frozen=True)
class OwnTime:
    """A rank's seconds for a step, without its waits for other ranks."""

    rank: int
    usual: float
    # Of the last ten samples, which are a second or a step apart. None until there are ten.
    least: float | None = None


@dataclass(frozen=True)
class Progress:
    step: int
    epoch: int
    # The last step whose code has all run on this node's first rank, that after an epoch's inner loop included.
    passed_step: int
    metrics: dict[str, float] = field(default_factory=dict)
    total_steps: int | None = None
    step_seconds: float | None = None
    timing: Timing | None = None
    own_times: tuple[OwnTime, ...] = ()
    # The observer has counted these steps, so the next attempt may not carry on from them.
    only_watched: bool = False


@dataclass(frozen=True)
class Checkpoint:
    step: int
    # Relative to the job's output folder, unless the script chose a folder outside it.
    path: str


@dataclass(frozen=True)
class Protection:
    """Of the workers that have said hello."""

    is_exact: bool
    reason: str


@dataclass(frozen=True)
class Check:
    """An order to check this node, in a group of `size` nodes that meet at the first one's address."""

    number: int
    rank: int
    size: int
    address: str
    port: int


@dataclass(frozen=True)
class CheckResult:
    """Times are those of the node's slowest device."""

    number: int
    product_seconds: float | None = None
    all_reduce_seconds: float | None = None
    # What went wrong on this node alone, and whether that is a wrong value.
    problem: str | None = None
    is_wrong: bool = False
    # What went wrong in the all-reduce, which may be a partner's fault.
    link_problem: str | None = None


@dataclass(frozen=True)
class Breakpoint:
    rank: int
    # The file and the line, and the exception if there was one.
    place: str


Outcome = Literal["succeeded", "saved", "stopped", "failed"]


@dataclass(frozen=True)
class AgentState:
    address: str
    # Reserved for the next attempt: for the store, should this node be its first, or for a TensorFlow worker.
    port: int
    # It could start workers at once.
    ready: bool = False
    # It got SIGTERM.
    leaving: bool = False
    # The last attempt that it heard of. The fields down to `progress` are about that attempt.
    attempt: int = 0
    # Processes of the attempt may still exist.
    busy: bool = False
    outcome: Outcome | None = None
    failure: Failure | None = None
    # The first of its ranks to exit with code 0.
    finished_rank: int | None = None
    # Its workers resume where an earlier attempt has saved. The name is what released agents send.
    uses_library: bool = False
    # Its workers can stop between two steps.
    can_pause: bool = False
    # None until the hang rule is armed.
    stalled: bool | None = None
    # The same for workers that are only watched, which may just be evaluating. With `stall`, their stacks are stored.
    looks_stalled: bool | None = None
    stall: Failure | None = None
    # It is stalled because a signal has stopped a worker. Then another node's progress or `busy` block is no excuse.
    has_frozen_worker: bool = False
    protection: Protection | None = None
    progress: Progress | None = None
    committing: bool = False
    checkpoint: Checkpoint | None = None
    checkpoint_problem: str | None = None
    # Every checkpoint needs this node's files.
    has_shards: bool = False
    # silent: it leaves calls unanswered, and `checkpoint_problem` says so. blocks: the node gets no further either.
    volume: Literal["answers", "silent", "blocks"] = "answers"
    # No worker is left, and the volume has refused the snapshot of this step. The agent keeps trying to commit it.
    unsaved_step: int | None = None
    # Why this node can never run the job.
    setup_problem: str | None = None
    # Where it answers its neighbours' pings.
    echo_port: int | None = None
    # The node ranks of neighbours that once answered. These refuse connections now.
    closed: tuple[int, ...] = ()
    # And these leave pings unanswered, while this node's workers make no progress.
    unanswered: tuple[int, ...] = ()
    # Reserved for the next check. None: it cannot run one.
    check_port: int | None = None
    check: CheckResult | None = None
    # The ranks that have stopped in the debugger.
    breakpoints: tuple[Breakpoint, ...] = ()
    # The ranks of the attempt that have failed for a broken connection, and have printed no traceback.
    cut_off: tuple[int, ...] = ()


@dataclass(frozen=True)
class Neighbour:
    node_rank: int
    address: str
    port: int


@dataclass(frozen=True)
class Assignment:
    node_rank: int
    addresses: tuple[str, ...]
    master_port: int
    full_nodes: int
    min_nodes: int
    # Steps up to this one were done before.
    furthest_step: int = 0
    # One for each address, in a TensorFlow job.
    ports: tuple[int, ...] = ()
    # The job has had that many faults in its last seconds of running.
    recent_faults: int = 0
    recent_seconds: int = 0
    # The nodes that this one pings.
    neighbours: tuple[Neighbour, ...] = ()


@dataclass(frozen=True)
class Directive:
    """`save` and `stop` are the planned stop: one node is told to save, and the others are held back by it."""

    action: Literal["wait", "run", "save", "stop", "dump", "kill", "exit"]
    attempt: int = 0
    assignment: Assignment | None = None
    hang_timeout_seconds: int = 0
    exit_code: int = 0
    # For one node to leave in the output folder, as JSON.
    final_status: str | None = None
    # With `wait`, for an agent that has a `check_port`.
    check: Check | None = None

    @property
    def gist(self) -> "Directive":
        """Enough to tell one directive from the next, without a thousand addresses."""
        return Directive(self.action, self.attempt, None, self.hang_timeout_seconds, self.exit_code, check=self.check)


@dataclass(frozen=True)
class Call:
    job_uid: str
    # Rises with every call, since an abandoned call can arrive after the one that replaced it.
    sequence: int
    state: AgentState
    # The answer is held until there is a directive with another gist than this.
    following: Directive | None = None


@dataclass(frozen=True)
class Answer:
    # None: nothing new.
    directive: Directive | None = None
