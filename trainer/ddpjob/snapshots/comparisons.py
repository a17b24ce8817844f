"""Finds out whether the ranks' copies of the replicated state are still equal, as they must be to be stored only once.

Each rank sends digests (hashes) of its state to the relay (`relay.py`). This module groups them by the moment in
training at which they were taken, and gives the verdict that all ranks then get: which objects differ, on which ranks.
"""

import collections
import enum
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_OPEN_COMPARISONS = 16


class Moment(NamedTuple):
    """In the order in which a rank comes to them."""

    # How many loops the rank had ended before.
    loop: int
    # By a `break` or at the loop's end.
    has_left: bool
    step: int


@dataclass(frozen=True)
class Digests:
    moment: Moment
    # By object, and the name of a value in it.
    values: dict[tuple[str, str], int]


class Difference(NamedTuple):
    """The first one in an object."""

    key: str
    name: str
    # A rank of the largest group that agrees, and those outside that group.
    usual_rank: int
    odd_ranks: list[int]


class Outcome(enum.Enum):
    COMPARED = enum.auto()
    # A rank has gone past the moment another way.
    UNEVEN = enum.auto()
    RANK_LOST = enum.auto()


@dataclass(frozen=True)
class Verdict:
    moment: Moment
    outcome: Outcome
    differences: tuple[Difference, ...] = ()


class Comparisons:
    def __init__(self, size: int) -> None:
        self._size = size
        self._open: dict[Moment, dict[int, Digests]] = {}
        self._latest = [Moment(0, False, -1)] * size

    def add(self, rank: int, digests: Digests) -> None:
        self._open.setdefault(digests.moment, {})[rank] = digests
        self._latest[rank] = digests.moment

    def verdicts(self, connected: Container[int]) -> Iterator[Verdict]:
        """Those that have become known."""
        for moment in sorted(self._open):
            heard = self._open[moment]
            missing = [rank for rank in range(self._size) if rank not in heard]
            if not missing:
                verdict = Verdict(moment, Outcome.COMPARED, differences_among([heard[rank] for rank in sorted(heard)]))
            elif any(self._has_passed(rank, moment) for rank in missing):
                verdict = Verdict(moment, Outcome.UNEVEN)
            elif any(rank not in connected for rank in missing) or len(self._open) > _OPEN_COMPARISONS:
                verdict = Verdict(moment, Outcome.RANK_LOST)
            else:
                continue
            del self._open[moment]
            yield verdict

    def _has_passed(self, rank: int, moment: Moment) -> bool:
        latest = self._latest[rank]
        return latest > moment or (latest.has_left and latest.loop == moment.loop)


def differences_among(by_rank: list[Digests]) -> tuple[Difference, ...]:
    if all(each.values == by_rank[0].values for each in by_rank):
        return ()
    found: dict[str, Difference] = {}
    for key, name in dict.fromkeys(place for each in by_rank for place in each.values):
        values = [each.values.get((key, name)) for each in by_rank]
        if key not in found and len(set(values)) > 1:
            usual = collections.Counter(values).most_common(1)[0][0]
            odd_ranks = [rank for rank, value in enumerate(values) if value != usual]
            found[key] = Difference(key, name, values.index(usual), odd_ranks)
    return tuple(found.values())
