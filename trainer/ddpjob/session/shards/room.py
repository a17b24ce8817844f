"""Checks that each node has memory for two snapshots of each of its ranks, and for copies of another node's.

If memory is short, the job first gives up the copies. If that is not enough it gives up snapshots too, and writes
checkpoints straight to the volume.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ddpjob.linux import cgroup
from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.snapshots import ring
from ddpjob.state.slot_writer import USABLE_MEMORY
from ddpjob.wire.protocol import MACHINE_VARIABLE, ZONE_VARIABLE


class _Need(NamedTuple):
    """One rank's, in bytes."""

    both_slots: int
    missing: int
    available: int | None
    allocated_for_copies: int


class Room:
    def __init__(self, group: Group, keeper: Keeper, exchange: Callable[[Any], list[Any]]) -> None:
        """Tells each node where to send its copies. Collective."""
        self.has_slots = True
        self.has_copies = keeper.outlives_worker and group.size > group.local_size
        self._group, self._keeper, self._exchange = group, keeper, exchange
        site = ring.Site(os.environ.get(ZONE_VARIABLE, ""), os.environ.get(MACHINE_VARIABLE, ""))
        sites, doors = zip(*group.exchange((site, keeper.door))[:: group.local_size], strict=True)
        self._keepers = ring.keepers_of(sites)
        if self.has_copies and group.local_rank == 0:
            keeper.send_copies(doors[self._keepers[group.rank // group.local_size]])

    def check(self, slot_bytes: int) -> str | None:
        """Before any rank allocates, since a node's ranks share its limit. Returns what is given up. Collective."""
        keeper, count = self._keeper, self._group.local_size
        missing = sum(max(0, slot_bytes - slot.size) for slot in keeper.slots)
        needs = self._exchange(_Need(2 * slot_bytes, missing, cgroup.available_bytes(), keeper.copy_bytes))
        nodes = [needs[first : first + count] for first in range(0, len(needs), count)]
        copies = {self._keepers[index]: sum(each.both_slots for each in node) for index, node in enumerate(nodes)}
        if self.has_slots and (short := _shortage(nodes, dict.fromkeys(copies, 0))):
            self.has_slots = self.has_copies = False
            return (
                f"two snapshots need {short}. Checkpoints go straight to the volume, and a crash goes back to the last"
            )
        if self.has_copies and (short := _shortage(nodes, copies)):
            self.has_copies = False
            return (
                f"snapshots and the copies of another node's need {short}. The job goes on without copies, so a lost "
                "node goes back to the last checkpoint"
            )
        keeper.copy_bytes = max(keeper.copy_bytes, copies[self._group.rank // count] * self.has_copies)
        return None


def _shortage(nodes: Sequence[Sequence[_Need]], copies: dict[int, int]) -> str | None:
    for index, node in enumerate(nodes):
        missing = sum(each.missing for each in node) + max(0, copies[index] - node[0].allocated_for_copies)
        if (available := node[0].available) is not None and missing > USABLE_MEMORY * available:
            return f"{missing / 2**20:.0f} MiB more on node {index}, where {available / 2**20:.0f} MiB is free"
    return None
