"""Assembles a sharded checkpoint from shares. A share is the files of one rank.

Each share is written to one unfinished folder, followed by a receipt that lists its files. The writer that finds all
receipts there turns them into the manifest. So no writer waits for another, and the checkpoint counts only once every
share is written.
"""

import contextlib
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ddpjob.storage.manifest import MANIFEST, FileRecord, Manifest
from ddpjob.storage.stamps import Contents, Share, Stamp
from ddpjob.storage.syncing import sync, write_file

RECEIPTS = "receipt-*.json"
_PASSING = ".part-"


class Receipt(NamedTuple):
    stamp: Stamp
    files: dict[str, FileRecord]

    def as_bytes(self) -> bytes:
        return json.dumps([self.stamp.as_list(), {name: asdict(each) for name, each in self.files.items()}]).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Receipt":
        stamp, files = json.loads(data)
        return cls(Stamp.from_list(stamp), {name: FileRecord(**each) for name, each in files.items()})


def receipt_name(rank: int) -> str:
    return RECEIPTS.replace("*", str(rank))


def manifest_of(receipts: Sequence[Receipt]) -> Manifest:
    """`receipts` are by rank."""
    stamp = receipts[0].stamp
    return Manifest(stamp.step, stamp.attempt, stamp.time, {n: r for each in receipts for n, r in each.files.items()})


def unfinished_folder(parent: Path, step: int, share: Share) -> Path:
    return parent / f".tmp-{step}-{share.set_id}"


def add(folder: Path, stamp: Stamp, share: Share, contents: Contents, syncs: bool) -> None:
    """Writes nothing if the share is there already, as it may be from another node's copy."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if _has_files(folder, Receipt.parse((folder / receipt_name(share.rank)).read_bytes()).files):
            return
    files: dict[str, FileRecord] = {}
    try:
        for name, chunks in contents.items():
            files[name] = _put(folder / name, chunks, syncs)
        _put(folder / receipt_name(share.rank), [Receipt(stamp, files).as_bytes()], syncs)
    except BaseException:
        _remove(folder / name for name in files)  # or they would keep a full volume full
        raise


def seal(folder: Path, share: Share) -> bool:
    """Writes the manifest, if every rank's receipt is there."""
    names = [receipt_name(rank) for rank in range(share.size)]
    if not {entry.name for entry in folder.iterdir()}.issuperset(names):
        return False
    manifest = manifest_of([Receipt.parse((folder / name).read_bytes()) for name in names])
    if not _has_files(folder, manifest.files):  # a second writer of a share has failed, and removed them
        return False
    _put(folder / MANIFEST, [manifest.as_json().encode()], syncs=True)
    sync(folder)
    return True


def tidy(checkpoint: Path) -> None:
    """Removes the receipts, and what killed writers have left."""
    _remove([*checkpoint.glob(RECEIPTS), *checkpoint.glob(f"{_PASSING}*")])


def waiting_in(checkpoints: Path) -> list[tuple[str | None, Path]]:
    """In a folder that is mirrored, the receipts that have not gone to the bucket. Each with its checkpoint's name."""
    found: list[tuple[str | None, Path]] = [(None, each) for each in checkpoints.glob(f".tmp-*/{RECEIPTS}")]
    found += [(each.parents[1].name, each) for each in checkpoints.glob(f"named/*/.tmp-*/{RECEIPTS}")]
    return sorted(found, key=lambda each: int(each[1].parent.name.split("-")[1]))


def _has_files(folder: Path, files: Mapping[str, FileRecord]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return all((folder / name).stat().st_size == record.size for name, record in files.items())
    return False


def _put(path: Path, chunks: Iterable[bytes | memoryview], syncs: bool) -> FileRecord:
    unfinished = path.with_name(f"{_PASSING}{uuid.uuid4().hex[:8]}")
    try:
        record = write_file(unfinished, chunks, syncs)
        unfinished.replace(path)
    finally:
        _remove([unfinished])
    return record


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
