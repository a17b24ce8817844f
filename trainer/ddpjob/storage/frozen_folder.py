"""Manages `checkpoints/_frozen/`, where weights that are not trained are stored once, and not in every checkpoint.

Each file is named by its sha256, and checkpoints and snapshots refer to it. No node can see which files the snapshots
in another node's memory need. So a worker keeps renewing the modification time of a file that it uses, and a file is
removed only when no checkpoint lists it and nobody has renewed it for an hour.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from ddpjob.storage.manifest import FROZEN_FOLDER, FROZEN_LIST, Damaged, FileRecord, check_file, read_frozen_list
from ddpjob.storage.rereading import Unreadable, is_missing
from ddpjob.storage.syncing import sync, write_file

RENEW_SECONDS = 600
_UNUSED_SECONDS = 3600


class FrozenFolder:
    def __init__(self, checkpoints: Path) -> None:
        self.path = checkpoints / FROZEN_FOLDER

    def put(self, chunks: Callable[[], Iterable[bytes | memoryview]]) -> FileRecord:
        """Writes nothing if the file is there and whole. Raises OSError if the volume refuses."""
        self.path.mkdir(parents=True, exist_ok=True)
        digest, size = hashlib.sha256(), 0
        for chunk in chunks():
            digest.update(chunk)
            size += len(chunk)
        file = FileRecord(size, digest.hexdigest())
        with contextlib.suppress(Damaged, Unreadable):  # the same bytes can take its place
            if self.renew(file):
                self.verify(file)
                return file
        unfinished = self.path / f".tmp-{uuid.uuid4().hex}"
        try:
            file = write_file(unfinished, chunks())
            unfinished.replace(self.path / file.frozen_name)
        finally:
            with contextlib.suppress(OSError):
                unfinished.unlink()
        sync(self.path)
        sync(self.path.parent)
        return file

    def verify(self, file: FileRecord) -> None:
        """Reads every byte. Raises Damaged or Unreadable."""
        check_file(self.path / file.frozen_name, file, f"the file of frozen weights {self.path / file.frozen_name}")

    def renew(self, file: FileRecord) -> bool:
        """False if it is gone, or has another size."""
        path = self.path / file.frozen_name
        with contextlib.suppress(OSError):  # a volume that is read-only removes nothing either
            os.utime(path)
        try:
            return path.stat().st_size == file.size
        except OSError as error:
            return not is_missing(error)

    def note_edit(self, file: FileRecord) -> None:
        """Tells other nodes and later attempts that a script edits these weights in a way that a sample misses."""
        with contextlib.suppress(OSError):
            self._edit_note(file).touch()

    def was_edited(self, file: FileRecord) -> bool:
        with contextlib.suppress(OSError):
            return self._edit_note(file).exists()
        return False

    def sweep(self, just_written: Path) -> None:
        """The volume's clock may differ from ours, so `just_written` gives the time."""
        with contextlib.suppress(OSError):  # in doubt, all files stay
            entries, deadline = list(self.path.iterdir()), just_written.stat().st_mtime - _UNUSED_SECONDS
            listed = self._listed()
            for entry in entries:
                weights = entry.with_suffix(".safetensors")
                owner = weights if weights.exists() else entry  # a note stays for as long as its weights
                if entry.stem not in listed and owner.stat().st_mtime < deadline:
                    entry.unlink()

    def _listed(self) -> set[str]:
        checkpoints, listed = self.path.parent, set[str]()
        # Without glob, which passes over a folder that it cannot read.
        versions = [version for name in _entries(checkpoints / "named") for version in _entries(name)]
        for folder in (*checkpoints.iterdir(), *versions):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, Damaged):
                listed.update(file.sha256 for file in read_frozen_list((folder / FROZEN_LIST).read_bytes()))
        return listed

    def _edit_note(self, file: FileRecord) -> Path:
        return self.path / f"{file.sha256}.edited"


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
