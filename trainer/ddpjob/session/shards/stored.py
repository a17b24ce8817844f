"""Opens a sharded snapshot or checkpoint for a resume. Each rank reads the bytes that it needs by itself."""

from collections.abc import Mapping
from typing import Any

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.session.stored import Stored
from ddpjob.state import zero
from ddpjob.state.keys import Key
from ddpjob.state.leaves import each_leaf
from ddpjob.state.rank_part import RankPart
from ddpjob.state.shards.reading import ShardSet
from ddpjob.storage.manifest import Damaged, rank_file, shard_file, state_file
from ddpjob.storage.ranges import Ranges
from ddpjob.storage.store import Sharded, Store


class StoredShards(Stored):
    def __init__(
        self, group: Group, ranges: Ranges, sizes: Mapping[str, int], origin: str, slot_index: int | None = None
    ) -> None:
        """`sizes` are those of its files. `slot_index` says which of each rank's two slots has it, if any."""
        self.origin, self.group, self.slot_index, self.is_sharded = origin, group, slot_index, True
        self._shards = shards = ShardSet(ranges, sizes, origin, group.rank, group.size)
        if shards.binding is not None and not shards.has_same_size:
            raise shards.refusal()
        self._take(shards.contents)
        self.workers = shards.size if rank_file(0) in sizes else 0
        own = rank_file(group.rank if group.rank < shards.size else 0)
        self.part = RankPart(shards.read_file(own), group.device, origin) if own in sizes else None

    def outline(self, key: Key, item: Any) -> Any:
        shards, outline = self._shards, self._shards.outline(key)
        is_partial = shards.contents["objects"][str(key)]["is_partial"]
        if is_partial and not (zero.is_zero(item) and shards.has_same_size):
            if shards.binding is not None:
                raise shards.refusal()
            outline["state"] = {n: each for theirs in shards.outlines(key) for n, each in theirs["state"].items()}
        return outline

    def state_of(self, key: Key, borrow: bool = False, part: str | None = None, to_device: bool = False) -> Any:
        outline = self._shards.outline(key)
        return each_leaf(outline if part is None else outline[part])

    def was_arranged_otherwise(self, is_sharded: bool) -> bool:
        return self._shards.has_same_size and any(self.group.exchange(self._shards.was_recut or not is_sharded))

    def release(self) -> None:
        """No rank writes to the slots that it came from before all have met for a snapshot."""


def open_checkpoint(group: Group, store: Store, found: Sharded) -> StoredShards:
    """Each rank checks its share of the files. Raises Damaged on all ranks if one is not whole. Collective."""
    ranges, files = store.ranges_of(found), found.manifest.files
    ranks = range(group.rank, len(files), group.size)
    problem: Exception | None = None
    try:
        for name in (name_of(rank) for rank in ranks for name_of in (state_file, rank_file, shard_file)):
            if name in files:
                ranges.check(name, files[name])
    except (Damaged, Error) as error:
        problem = error
    if problems := [each for each in group.exchange(problem) if each is not None]:
        raise min(problems, key=lambda each: not isinstance(each, Damaged))
    sizes = {name: record.size for name, record in files.items()}
    return StoredShards(group, ranges, sizes, f"the checkpoint {found.place}")
