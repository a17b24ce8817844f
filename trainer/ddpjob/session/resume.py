"""Finds the newest state there is, in a node's memory or on the volume, and brings it to every rank."""

import itertools
import logging
import math
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.snapshots.slots import Slot, newest
from ddpjob.state import layout, trees
from ddpjob.state.capture import FIRST_CALL, REGISTERED_FILE
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key
from ddpjob.state.rank_part import RankPart
from ddpjob.storage import pulse
from ddpjob.storage.manifest import (
    FROZEN_LIST,
    STATE_FILE,
    Damaged,
    FileRecord,
    Manifest,
    frozen_files,
    rank_file,
    read_frozen_list,
)
from ddpjob.storage.rereading import Unreadable, reread
from ddpjob.storage.store import Store

Files = dict[str, memoryview]


class StoredObject(NamedTuple):
    class_name: str
    # Where its tensors are, and the rest of its state.
    file: str
    rest: Any
    # A model's `frozen.History`.
    frozen: dict[str, Any]


class Stored:
    """A stored state. Its tensors stay with the rank `source` until an object asks for them."""

    def __init__(self, group: Group, source: int, files: Files, origin: str, is_shared: bool = False) -> None:
        """`is_shared` says that every rank has `files`, so that none needs a broadcast."""
        self.origin = origin
        self._is_shared = is_shared
        self.group = group
        self._source = source
        self._files = files
        rest, self._entries, part_sizes = group.decide(source, self._describe)
        contents = trees.load(rest, f"{STATE_FILE} of {origin}")
        try:
            self.cursor = Cursor(**contents["cursor"])
            self.objects = {
                Key.parse(key): StoredObject(each["class"], each["file"], each["state"], each.get("frozen", {}))
                for key, each in contents["objects"].items()
            }
            self.lines = str(contents.get("lines", ""))
            self.call = str(contents.get("call", FIRST_CALL))
            self.extras = dict(contents.get("extras", {}))
            self._on_gpu = set(contents.get("on_gpu", ()))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Error(f"{STATE_FILE} of {origin} was not written by ddpjob. Use another output folder.") from None
        # How many ranks have stored a part. A rank that had no part then gets rank 0's.
        self.workers = len(part_sizes)
        self.part = RankPart(self._fetch_part(part_sizes), group.device, origin) if part_sizes else None

    def state_of(self, key: Key, borrow: bool = False, part: str | None = None, to_device: bool = False) -> Any:
        """Collective. `borrow` skips a copy, for a caller that does not keep the tensors."""
        _, file, rest, _ = self.objects[key]
        return trees.join(rest if part is None else rest[part], lambda name: self.tensor(file, name, borrow, to_device))

    def tensor(self, file: str, name: str, borrow: bool, to_device: bool = False) -> torch.Tensor:
        """Collective. With `to_device` only a single number, such as an optimizer's step, stays in host memory."""
        entry: layout.Entry = self._entries[file][name]
        moves = (to_device and math.prod(entry.shape) > 1) or (file == REGISTERED_FILE and name in self._on_gpu)
        device = self.group.device if moves else torch.device("cpu")
        if self._is_shared or self.group.rank == self._source:
            tensor = entry.view(self._files[file]).to(device, copy=not borrow)
        else:
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
        if entry.size and not self._is_shared:
            self.group.broadcast(tensor.view(-1).view(torch.uint8), self._source)
        return tensor

    def release(self) -> None:
        """Collective. No rank may write a snapshot into memory that another is still reading."""
        if self._is_shared:
            self.group.exchange(None)

    def _describe(self) -> tuple[bytes, dict[str, dict[str, layout.Entry]], list[int]]:
        parts = list(itertools.takewhile(self._files.__contains__, map(rank_file, itertools.count())))
        try:
            shared = self._files.keys() - {STATE_FILE, FROZEN_LIST, *parts}
            entries = {name: layout.read_entries(self._files[name]) for name in shared}
        except ValueError as error:
            raise Error(f"a file of {self.origin} was not written by ddpjob: {error}.") from None
        return bytes(self._files[STATE_FILE]), entries, [len(self._files[name]) for name in parts]

    def _fetch_part(self, sizes: list[int]) -> bytes:
        group = self.group
        own = group.rank if group.rank < len(sizes) else 0
        if self._is_shared:
            return bytes(self._files[rank_file(own)])
        found = b""
        for rank, size in enumerate(sizes[: group.size]):  # one by one, so that no rank must hold all of them
            data = self._files[rank_file(rank)] if group.rank == self._source else bytes(size)
            received = group.broadcast(layout.as_tensor(data), self._source)
            found = layout.as_bytes(received) if rank == own else found
        return found


def files_of(folder: Path, manifest: Manifest) -> Files:
    """Of a checkpoint that was found whole, with those of its frozen weights."""
    paths = [*(folder / name for name in manifest.files), *frozen_files(folder)]
    return {path.name: _map(path) for path in paths}


def find(group: Group, slots: Sequence[Slot], store: Store, log: logging.Logger) -> Stored | None:
    """Collective. A slot or a checkpoint is whole only with every rank's part, so what this finds is complete."""
    with pulse.reads_heard_by(slots[0].note_read if slots else lambda _: None):
        return _find(group, slots, store, log)


def _find(group: Group, slots: Sequence[Slot], store: Store, log: logging.Logger) -> Stored | None:
    slot = newest(slots)
    stamps = group.exchange(slot and slot.label.stamp)
    steps = [-1 if stamp is None else stamp.step for stamp in stamps]
    holder = steps.index(max(steps))  # rank 0 wins a tie
    files: Files = {}
    if steps[holder] >= 0 and (damage := group.decide(holder, lambda: _frozen_damage(slot, store))):
        return _find_without_snapshot(group, slots, store, log, f"the snapshot of step {steps[holder]}", damage)

    def open_volume() -> str | None:
        found = store.newest_whole(log.warning)
        if found is None or found[1].step <= steps[holder]:
            return None
        files.update(files_of(*found))
        return str(found[0])

    def try_volume() -> str | None:
        is_ahead = False
        try:
            step = store.newest_step(can_wait=steps[holder] < 0)
            is_ahead = step is not None and step > steps[holder]
            return open_volume() if is_ahead else None
        except Error as error:
            if steps[holder] < 0 or (is_ahead and isinstance(error, Unreadable)):
                raise
            log.warning("%s", error)
            return None

    if (folder := group.decide(0, try_volume)) is not None:
        return Stored(group, 0, files, f"the checkpoint {folder}")
    if steps[holder] < 0:
        return None
    is_shared = group.size == group.local_size and len(set(stamps)) == 1
    if slot is not None and (is_shared or group.rank == holder):
        memory = memoryview(mmap.mmap(slot.file, 0))
        files = {name: memory[offset : offset + size] for name, (offset, size) in slot.label.files.items()}
        files |= {each.frozen_name: _map(store.frozen.path / each.frozen_name) for each in _frozen_of(slot)}
    return Stored(group, holder, files, f"the snapshot of rank {holder}", is_shared)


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
    group: Group, slots: Sequence[Slot], store: Store, log: logging.Logger, snapshot: str, damage: str
) -> Stored:
    if group.is_main:
        log.warning("skipping %s: %s", snapshot, damage)
    if (stored := _find(group, [], store, log)) is None:
        raise Error(
            f"{snapshot} is damaged, and there is no checkpoint: {damage}. "
            "Restore that file from a backup, or start the job anew."
        )
    for slot in slots:  # or it would count as newer than this attempt's snapshots
        slot.clear()
    return stored
