"""Chooses, for each node, the other node that keeps a copy of its sharded snapshots.

Each node keeps the copies of exactly one other. Where possible the two are in different zones, or on different
machines, so that one failure does not take both.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple


class Site(NamedTuple):
    """Where a node runs. Either part may be unknown, and is then empty."""

    zone: str
    machine: str


def keepers_of(sites: Sequence[Site]) -> list[int]:
    """By node, the one that gets its copies: in another zone if it can be, and else on another machine.

    The nodes stand in a ring, sorted by their site. Each looks as far ahead as the largest group is long.
    """
    order = sorted(range(len(sites)), key=sites.__getitem__)
    groupings = collections.Counter(site.zone for site in sites), collections.Counter(sites)
    ahead = next((max(groups.values()) for groups in groupings if len(groups) > 1), 1)
    keepers = {node: order[(place + ahead) % len(order)] for place, node in enumerate(order)}
    return [keepers[node] for node in range(len(sites))]
