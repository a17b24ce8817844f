"""The messages by which workers are forked and killed.

The agent sends orders to its warm process, which passes some on to a standby (see `standby/`). Both send answers back.
"""

from dataclasses import dataclass
from typing import Literal

from ddpjob.wire.channel import Message


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class Fork(Message):
    """Comes with the pipes for the new process's output. `Started` or `Dropped` answers, by its name."""

    becomes: Literal["torchrun", "script", "exec", "standby"]
    name: str
    arguments: list[str]
    environment: dict[str, str]
    # The store that a torchrun waits for before it starts.
    master: Address | None = None


@dataclass(frozen=True)
class Kill(Message):
    spare: list[int]


@dataclass(frozen=True)
class Ready(Message):
    problem: str | None


@dataclass(frozen=True)
class Started(Message):
    pid: int
    name: str = ""


@dataclass(frozen=True)
class Dropped(Message):
    """The order to kill came while this worker was waiting for its standby."""

    name: str


@dataclass(frozen=True)
class Note(Message):
    """For the log."""

    text: str


@dataclass(frozen=True)
class Prepared(Message):
    """A standby tells the warm process that it has imported all that it may."""

    is_of_use: bool
    note: str | None
    # The next import reads a rank's variables.
    needs_rank: bool = False
    # In bytes.
    size: int = 0


@dataclass(frozen=True)
class Refused(Message):
    """A worker from this standby would not see what a cold start sees."""

    reason: str


@dataclass(frozen=True)
class Exited(Message):
    pid: int
    code: int


@dataclass(frozen=True)
class Killing(Message):
    """Exits from here on are our own doing."""


@dataclass(frozen=True)
class Killed(Message):
    none_is_left: bool
