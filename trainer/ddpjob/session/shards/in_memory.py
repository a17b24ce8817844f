"""Finds the newest sharded snapshot that is still complete in the memory of the job's nodes.

It needs every rank's share. A share may be on the node that took it, or be the copy that another node keeps.
"""

import collections
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.session.shards.stored import StoredShards
from ddpjob.snapshots import copies
from ddpjob.snapshots.slots import Label, Slot
from ddpjob.storage.ranges import fill_from
from ddpjob.wire.channel import Channel
from ddpjob.wire.messages import HeldShare, NodeDoor

# How long a resume waits for shares that are on their way to a bucket, before it takes an earlier state.
_SENDING_SECONDS = 600


class Node(NamedTuple):
    door: NodeDoor
    held: Sequence[HeldShare]


class _Source(NamedTuple):
    is_copy: bool
    door: NodeDoor
    slot_index: int
    label: Label


def node_of(group: Group, keeper: Keeper) -> Node | None:
    """What this rank tells the others. One speaks for its node."""
    return Node(keeper.door, keeper.held) if keeper.door and keeper.held and group.local_rank == 0 else None


class SharesInMemory:
    def __init__(self, set_id: str, sources: Mapping[int, _Source]) -> None:
        """`sources` are by the rank that took the snapshot."""
        self.step = sources[0].label.stamp.step
        self._set_id, self._sources = set_id, sources
        self._ranks = {name: rank for rank, source in sources.items() for name in source.label.files}
        self._channels: dict[NodeDoor, Channel] = {}
        self._own: dict[int, Slot] = {}

    def open(self, group: Group, keeper: Keeper, commits: bool) -> StoredShards:
        """With `commits`, the nodes also make it a checkpoint, with their copies of what a lost node held."""
        if commits and group.local_rank == 0:
            here = [rank for rank, source in self._sources.items() if source.door == keeper.door]
            keeper.commit_shares(self._set_id, here)
        index = self._sources[0].slot_index
        if group.rank in self._sources and self._sources[group.rank].door == keeper.door:
            slot = keeper.rank_slots(group.local_rank)[index]
            self._own = {group.rank: slot} if copies.holds(slot, self._set_id, group.rank) else {}
        sizes = {name: size for each in self._sources.values() for name, (_, size) in each.label.files.items()}
        copied = [str(rank) for rank, source in sorted(self._sources.items()) if source.is_copy]
        more = f" (with another node's copy of rank{'s' * (len(copied) > 1)} {', '.join(copied)})" if copied else ""
        return StoredShards(group, self, sizes, f"the sharded snapshot{more}", index)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        rank = self._ranks[name]
        source = self._sources[rank]
        offset += source.label.files[name][0]
        if rank in self._own:
            fill_from(self._own[rank].file, offset, buffer)
            return
        try:
            if source.door not in self._channels:
                self._channels[source.door] = copies.connect(source.door)
            request = copies.ReadRange(self._set_id, rank, offset, len(buffer))
            copies.read_range(self._channels[source.door], request, buffer)
        except (OSError, EOFError) as error:
            raise ConnectionResetError(f"Connection closed by peer {source.door.host}, which holds {name}") from error

    def is_near(self, name: str) -> bool:
        return self._ranks[name] in self._own


def newest_complete(nodes: Sequence[Node | None], group: Group, keeper: Keeper) -> SharesInMemory | None:
    """`nodes` is what each rank has told. Collective."""
    sets: dict[str, dict[int, _Source]] = collections.defaultdict(dict)
    found = (
        _Source(each.is_copy, node.door, each.index, Label.parse(each.label.encode()))
        for node in filter(None, nodes)
        for each in node.held
    )
    for source in sorted(found, key=lambda each: each.is_copy):
        assert source.label.stamp.share is not None
        sets[source.label.stamp.share.set_id].setdefault(source.label.stamp.share.rank, source)
    stamps = {set_id: next(iter(sources.values())).label.stamp for set_id, sources in sets.items()}
    complete = [set_id for set_id, each in stamps.items() if each.share and len(sets[set_id]) == each.share.size]
    best = max(complete, key=lambda set_id: (stamps[set_id].step, stamps[set_id].attempt, set_id), default=None)
    commits = (each for each in stamps.values() if each.share and each.share.is_commit)
    if any(best is None or each.step > stamps[best].step for each in commits):
        _wait_for_storage(group, keeper)
    return None if best is None else SharesInMemory(best, sets[best])


def _wait_for_storage(group: Group, keeper: Keeper) -> None:
    """Nodes that have left may have committed their shares of a newer step, and ours may still be on their way."""
    slots, deadline = keeper.rank_slots(group.local_rank) if keeper.held else [], time.monotonic() + _SENDING_SECONDS
    while any(slot.pinned and not slot.is_stuck for slot in slots):
        time.sleep(0.005)
    with contextlib.suppress(Error):
        while keeper.volume.store.has_unsent() and time.monotonic() < deadline:
            keeper.volume.store.newest_step(can_wait=False)  # raises while the bucket is away
            time.sleep(0.2)
    group.exchange(None)
