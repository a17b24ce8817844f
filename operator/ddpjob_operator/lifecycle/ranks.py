"""Writes a set of ranks as short text for a message, such as "ranks 0-2, 5"."""

import itertools
from collections.abc import Collection


def in_words(ranks: Collection[int]) -> str:
    """As in "rank 3" and "ranks 0-2, 4, 5"."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}"
