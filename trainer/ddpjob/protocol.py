"""What agent and operator say to each other.

An agent posts its whole state, and the answer is the whole of what it should be doing. Neither side relies on having
heard an earlier message, so either may restart, and a repeated message changes nothing.

Running jobs keep their agents through an operator upgrade. So within one VERSION a new field needs a default, and
unknown fields are ignored.
"""

import dataclasses
import functools
import json
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

VERSION = 1
SYNC_PATH = f"/v{VERSION}/sync"
# For `python -c`. With -m, a file in the working directory could shadow an import.
AGENT_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from ddpjob.agent.main import main; main()"
CONFIG_VARIABLE = "DDPJOB_AGENT_CONFIG"
ADDRESS_VARIABLE = "DDPJOB_AGENT_ADDRESS"
METRICS_PORT = 9464
# The operator holds a call for at most this long, so calls double as heartbeats.
POLL_SECONDS = 2.0
# How long ranks may go on after a broken connection, so that the rank that broke it can say why.
BLAME_SECONDS = 3.0
MAX_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class AgentConfig:
    """What an agent is started with. The arguments of the job's program follow on the agent's command line."""

    job: str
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
    code_dir: str | None = None
    scratch_dir: str | None = None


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


@dataclass(frozen=True)
class Progress:
    step: int
    epoch: int
    # The last step whose code has all run on this node's first rank, that after an epoch's inner loop included.
    passed_step: int
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    # Relative to the job's output folder, unless the script chose a folder outside it.
    path: str


Outcome = Literal["succeeded", "saved", "stopped", "failed"]


@dataclass(frozen=True)
class AgentState:
    address: str
    # Reserved for the next attempt, should this node be its first.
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
    uses_library: bool = False
    # Its workers have entered a loop of the library, so they can stop between two steps.
    can_pause: bool = False
    # None until the hang rule is armed.
    stalled: bool | None = None
    progress: Progress | None = None
    committing: bool = False
    checkpoint: Checkpoint | None = None
    checkpoint_problem: str | None = None
    # Why this node can never run the job.
    setup_problem: str | None = None


@dataclass(frozen=True)
class Assignment:
    node_rank: int
    addresses: tuple[str, ...]
    master_port: int
    full_nodes: int
    min_nodes: int


@dataclass(frozen=True)
class Directive:
    """`save` and `stop` are the planned stop: one node is told to save, and the others are held back by it."""

    action: Literal["wait", "run", "save", "stop", "dump", "kill", "exit"]
    attempt: int = 0
    assignment: Assignment | None = None
    hang_timeout_seconds: int = 0
    exit_code: int = 0


@dataclass(frozen=True)
class Call:
    # Rises with every call, since an abandoned call can arrive after the one that replaced it.
    sequence: int
    state: AgentState
    # The answer is held until there is a directive other than this.
    following: Directive | None = None


@dataclass(frozen=True)
class Answer:
    # None: nothing new.
    directive: Directive | None = None


class MalformedMessage(ValueError):
    pass


Message = TypeVar("Message")


def encode(message: Any) -> str:
    return json.dumps(dataclasses.asdict(message), separators=(",", ":"))


def decode(kind: type[Message], text: str | bytes) -> Message:
    try:
        return typing.cast(Message, _parse(kind, json.loads(text)))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise MalformedMessage(f"not a {kind.__name__} of protocol version {VERSION}: {error}") from None


_field_types = functools.cache(typing.get_type_hints)


def _parse(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parse(arguments[0], value)
    if origin is Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_parse(arguments[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _parse(of, value[name]) for name, of in _field_types(kind).items() if name in value})
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise TypeError(f"expected {kind}, got {type(value).__name__}")
