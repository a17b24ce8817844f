"""Writes a file and syncs it, so that its bytes are on the volume, and not only in a cache, when the call returns."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ddpjob.storage import pulse
from ddpjob.storage.manifest import FileRecord

# One sync of a whole large file would look like a volume that has stopped. So a file is synced in parts, which grow
# for as long as the volume takes them quickly.
_FIRST_PART_BYTES = 16 * 2**20
_QUICK_SECONDS = 0.5


def write_file(path: Path, chunks: Iterable[bytes | memoryview], syncs: bool = True) -> FileRecord:
    digest, part_bytes, unsynced = hashlib.sha256(), _FIRST_PART_BYTES, 0
    with path.open("xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            unsynced += file.write(chunk)
            pulse.beat()
            if syncs and unsynced >= part_bytes:
                started = time.monotonic()
                os.fsync(file.fileno())
                is_quick = time.monotonic() < started + _QUICK_SECONDS
                part_bytes, unsynced = 4 * part_bytes if is_quick else part_bytes, 0
        file.flush()
        if syncs:
            os.fsync(file.fileno())
        pulse.beat()
        return FileRecord(file.tell(), digest.hexdigest())


def sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
