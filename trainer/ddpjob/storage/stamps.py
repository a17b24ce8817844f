"""A `Stamp` says which state a snapshot or a checkpoint holds: its step, its attempt, and when it was copied.

For sharded state it also says which rank's files these are, and to which set they belong.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Contents = Mapping[str, Iterable[bytes | memoryview]]


class Share(NamedTuple):
    """One rank's files of a sharded state. Only shares with the same `set_id` ever make a checkpoint together."""

    set_id: str
    rank: int
    size: int
    # It was taken for a checkpoint, and not only as a snapshot.
    is_commit: bool = False

    @property
    def suffix(self) -> str:
        """For a folder's name, which every rank must work out alike."""
        return hashlib.sha256(self.set_id.encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Stamp:
    step: int
    attempt: int
    time: float
    # None for a state that one writer has whole.
    share: Share | None = None

    @property
    def folder_name(self) -> str:
        return f"step-{self.step}-a{self.attempt}"

    def as_list(self) -> list[object]:
        return [self.step, self.attempt, self.time, self.share]

    @classmethod
    def from_list(cls, values: list) -> "Stamp":  # type: ignore[type-arg]
        step, attempt, time, share = values
        return cls(int(step), int(attempt), float(time), share and Share(*share))
