"""What a visitor and an agent say to each other. A visitor is a command such as `ddpjob stacks`, or the page.

The agent listens on a Unix socket that only its own user can open. On a cluster the way there is `exec` into the pod,
so Kubernetes decides who may visit. A visitor sends one line of JSON, and gets one back. Empty lines may come first, to
show that the agent is still at work. Jobs keep their agents through an upgrade, so a new field needs a default.
"""

from dataclasses import dataclass, field
from typing import Literal

# In a pod.
SOCKET_PATH = "/ddpjob/kit/visitors.sock"
# With this set, a script's uncaught exception opens the debugger.
POST_MORTEM_VARIABLE = "DDPJOB_DEBUG"
# Follows the debugger's output whenever it waits for a line.
AWAITS_LINE = b"\0"
MAX_PROFILED_STEPS = 100


@dataclass(frozen=True)
class Question:
    """After the answer to `debug`, the connection belongs to that rank's debugger."""

    about: Literal["stacks", "save", "profile", "debug", "workplace"]
    ranks: tuple[int, ...] = ()
    steps: int = 0


@dataclass(frozen=True)
class RankStack:
    rank: int
    # Of the main thread, outermost first, without the frames that have started the script.
    frames: tuple[str, ...]
    state: Literal["running", "waiting for a peer", "stopped by a signal", "not answering", "exited"]


@dataclass(frozen=True)
class Trace:
    rank: int
    # It covers the steps after `first_step`.
    first_step: int
    steps: int
    seconds: float
    # As a session has counted them. A watched script's show only in the trace.
    data_seconds: float
    # Of the gzipped trace. The traces' bytes follow the answer, in their order.
    size: int


@dataclass(frozen=True)
class Reply:
    problem: str | None = None
    stacks: tuple[RankStack, ...] = ()
    # For `save`: the checkpoint will be of this step or a later one.
    step: int = 0
    traces: tuple[Trace, ...] = ()
    # For `workplace`.
    folder: str = ""
    environment: dict[str, str] = field(default_factory=dict)
