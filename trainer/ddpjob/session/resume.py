"""Finds the newest state to resume from, and makes it available to every rank.

That may be a snapshot in the memory of any node, or a checkpoint in storage.
"""

import logging
import mmap
from collections.abc import Sequence
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.session.shards import in_memory
from ddpjob.session.shards.stored import open_checkpoint
from ddpjob.session.stored import Files, Stored
from ddpjob.snapshots.slots import Slot, newest
from ddpjob.state import layout
from ddpjob.storage import pulse
from ddpjob.storage.manifest import (
    FROZEN_LIST,
    Damaged,
    FileRecord,
    Manifest,
    frozen_files,
    read_frozen_list,
)
from ddpjob.storage.rereading import Unreadable, reread
from ddpjob.storage.store import Sharded, Store


def files_of(folder: Path, manifest: Manifest) -> Files:
    """Of a checkpoint that was found whole, with those of its frozen weights."""
    paths = [*(folder / name for name in manifest.files), *frozen_files(folder)]
    return {path.name: _map(path) for path in paths}


def find(group: Group, keeper: Keeper, log: logging.Logger) -> Stored | None:
    """Collective. What this finds has every rank's part, all from one step."""
    with pulse.reads_heard_by(keeper.slots[0].note_read):
        return _find(group, keeper.slots, keeper, log)


def _find(group: Group, slots: Sequence[Slot], keeper: Keeper, log: logging.Logger) -> Stored | None:
    slot, store = newest(slots), keeper.volume.store
    stamps, nodes = zip(*group.exchange((slot and slot.label.stamp, in_memory.node_of(group, keeper))), strict=True)
    steps = [-1 if stamp is None else stamp.step for stamp in stamps]
    holder = steps.index(max(steps))  # rank 0 wins a tie
    if steps[holder] >= 0 and (damage := group.decide(holder, lambda: _frozen_damage(slot, store))):
        return _find_without_snapshot(group, slots, keeper, log, f"the snapshot of step {steps[holder]}", damage)
    shares = in_memory.newest_complete(nodes, group, keeper)
    memory_step = max(steps[holder], shares.step if shares else -1)
    stored, stored_step = _find_checkpoint(group, store, memory_step, log)
    if stored is not None or memory_step < 0:
        return stored
    if shares is not None and shares.step >= steps[holder]:
        return shares.open(group, keeper, commits=stored_step < shares.step)
    files: Files = {}
    is_shared = group.size == group.local_size and len(set(stamps)) == 1
    if slot is not None and (is_shared or group.rank == holder):
        memory = memoryview(mmap.mmap(slot.file, 0))
        files = {name: memory[offset : offset + size] for name, (offset, size) in slot.label.files.items()}
        files |= {each.frozen_name: _map(store.frozen.path / each.frozen_name) for each in _frozen_of(slot)}
    return Stored(group, holder, files, f"the snapshot of rank {holder}", is_shared)


def _find_checkpoint(group: Group, store: Store, after: int, log: logging.Logger) -> tuple[Stored | None, int]:
    """The newest whole one, if it is of a later step than `after`. And the newest step that the storage lists."""
    files: Files = {}
    damaged: dict[str, str] = {}

    def open_newest() -> Sharded | str | None:
        found = store.newest_to_resume(log.warning, damaged)
        if found is None or found[1].step <= after:
            return None
        if isinstance(found, Sharded):
            return found
        files.update(files_of(*found))
        return str(found[0])

    def look() -> tuple[Sharded | str | None, int]:
        step = -1
        try:
            listed = store.newest_step(can_wait=after < 0)
            step = -1 if listed is None else listed
            return open_newest() if step > after else None, step
        except Error as error:
            if after < 0 or (step > after and isinstance(error, Unreadable)):
                raise
            log.warning("%s", error)
            return None, -1

    while True:
        found, step = group.decide(0, look)
        if not isinstance(found, Sharded):
            return found and Stored(group, 0, files, f"the checkpoint {found}"), step
        try:
            return open_checkpoint(group, store, found), step
        except Damaged as damage:
            damaged[found.place] = str(damage)


def _map(path: Path) -> memoryview:
    return reread(path, lambda: layout.map_file(path))


def _frozen_of(slot: Slot | None) -> list[FileRecord]:
    chunks = slot and slot.contents().get(FROZEN_LIST)
    return read_frozen_list(b"".join(chunks)) if chunks else []


def _frozen_damage(slot: Slot | None, store: Store) -> str | None:
    try:
        for file in _frozen_of(slot):
            store.frozen.verify(file)
    except Damaged as damage:
        return str(damage)
    return None


def _find_without_snapshot(
    group: Group, slots: Sequence[Slot], keeper: Keeper, log: logging.Logger, snapshot: str, damage: str
) -> Stored:
    if group.is_main:
        log.warning("skipping %s: %s", snapshot, damage)
    if (stored := _find(group, [], keeper, log)) is None:
        raise Error(
            f"{snapshot} is damaged, and there is no checkpoint: {damage}. "
            "Restore that file from a backup, or start the job anew."
        )
    for slot in slots:  # or it would count as newer than this attempt's snapshots
        slot.clear()
    return stored
