"""What an agent asks of its warm process, and what it hears back."""

from dataclasses import dataclass
from typing import Literal

from ddpjob.wire.channel import Message


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class Fork(Message):
    """Comes with the pipes for the new process's output. Forks are answered in the order of asking."""

    becomes: Literal["torchrun", "script", "exec"]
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
