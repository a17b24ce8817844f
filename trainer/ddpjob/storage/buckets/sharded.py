"""Writes and reads sharded checkpoints in a bucket.

Each node uploads the files of its own ranks, and the last to finish writes the manifest (see `storage/shares.py`). On a
resume, a rank reads back only the byte ranges that it needs.
"""

import contextlib
import fnmatch
import tempfile
from pathlib import Path
from typing import IO

from ddpjob.storage import shares
from ddpjob.storage.buckets.checkpoints import Checkpoints, Folder, download_checked
from ddpjob.storage.buckets.client import PART_BYTES, Bucket
from ddpjob.storage.buckets.patience import OUTAGE_SECONDS, patiently
from ddpjob.storage.manifest import MANIFEST, Damaged, FileRecord
from ddpjob.storage.ranges import fill_from
from ddpjob.storage.shares import Receipt


class Delivery:
    """One rank's files, which wait in a local folder beside their receipt."""

    def __init__(self, receipt: Path, name: str | None) -> None:
        self._path, self._name = receipt, name
        self._receipt = Receipt.parse(receipt.read_bytes())
        stamp = self._receipt.stamp
        assert stamp.share is not None
        self._share = stamp.share
        self._folder = f"{f'named/{name}/' if name else ''}{stamp.folder_name}-{stamp.share.suffix}"
        # Below `checkpoints/`.
        self.keys = [f"{self._folder}/{file}" for file in self._receipt.files]

    def send(self, remote: Checkpoints) -> Folder | None:
        """Returns the checkpoint if it is whole now. The local files are gone afterwards."""
        paths = [self._path.with_name(file) for file in self._receipt.files]
        manifest = shares.manifest_of([self._receipt])
        if (whole := remote.as_far_as(manifest, self._name)) is None:
            remote.begin(self._folder, manifest, self._name)
            for key, path in zip(self.keys, paths, strict=True):
                with path.open("rb") as file:
                    remote.bucket.put(key, file, path.stat().st_size)
            remote.bucket.put(f"{self._folder}/{self._path.name}", self._receipt.as_bytes())
            with contextlib.suppress(FileNotFoundError):  # another node has sealed it, and removed the receipts
                whole = self._seal(remote)
        for path in (self._path, *paths):
            path.unlink()
        return whole

    def _seal(self, remote: Checkpoints) -> Folder | None:
        bucket = remote.bucket.at(self._folder)
        if len(fnmatch.filter(bucket.list(), shares.RECEIPTS)) < self._share.size:
            return None
        names = [shares.receipt_name(rank) for rank in range(self._share.size)]
        manifest = shares.manifest_of([Receipt.parse(bucket.read(name)) for name in names])
        bucket.put(MANIFEST, manifest.as_json().encode())
        bucket.delete(names)
        return remote.settle(self._folder, manifest, self._name)


class BucketRanges:
    def __init__(self, uri: str, scratch: Path) -> None:
        """`uri` is a checkpoint's. What `check` has read stays in `scratch`, in files with no name."""
        self._bucket, self._scratch = Bucket(uri), scratch
        self._fetched: dict[str, IO[bytes]] = {}

    def check(self, name: str, record: FileRecord) -> None:
        self._fetched[name] = patiently(lambda: self._fetch(name, record), self._bucket.uri, OUTAGE_SECONDS)

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        if name in self._fetched:
            fill_from(self._fetched[name].fileno(), offset, buffer)
            return
        for start in range(0, len(buffer), PART_BYTES):
            self._read_part(name, offset + start, buffer[start : start + PART_BYTES])

    def is_near(self, name: str) -> bool:
        return name in self._fetched

    def _read_part(self, name: str, offset: int, part: memoryview) -> None:
        part[:] = patiently(lambda: self._bucket.read_range(name, offset, len(part)), self._bucket.uri, OUTAGE_SECONDS)

    def _fetch(self, name: str, record: FileRecord) -> IO[bytes]:
        if (entry := self._bucket.find(name)) is None:
            raise Damaged(f"{name} is missing")
        if entry.size != record.size:
            raise Damaged(f"{name} has {entry.size} bytes instead of {record.size}")
        file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115  # it is returned
        download_checked(self._bucket, name, record, file)
        file.flush()
        return file
