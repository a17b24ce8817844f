"""Writes that are on the volume when they return."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ddpjob.storage.manifest import FileRecord


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> FileRecord:
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return FileRecord(file.tell(), digest.hexdigest())


def sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
