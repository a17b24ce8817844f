"""Reads byte ranges from the files of a sharded state, so that a resuming rank loads only the pieces that it needs.

`Ranges` is the interface for any source of such files, and `FolderRanges` implements it for a folder on a volume.
"""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from ddpjob.storage.manifest import FileRecord, check_file
from ddpjob.storage.rereading import reread


class Ranges(Protocol):
    def read_into(self, name: str, offset: int, buffer: memoryview) -> None: ...

    def is_near(self, name: str) -> bool:
        """A second read of that file costs no more than a look at what the first has brought."""


class CheckedRanges(Ranges, Protocol):
    def check(self, name: str, record: FileRecord) -> None:
        """Reads the whole file. Raises Damaged."""


def fill_from(file: int, offset: int, buffer: memoryview) -> None:
    done = 0
    while done < len(buffer):
        if not (count := os.preadv(file, [buffer[done:]], offset + done)):
            raise EOFError(f"a file of the stored state ends before byte {offset + len(buffer)}")
        done += count


class FolderRanges:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # They stay open, since a later commit may remove the folder.
        self._files: dict[str, int] = {}

    def check(self, name: str, record: FileRecord) -> None:
        check_file(self._folder / name, record, name)

    def hold(self, names: Iterable[str]) -> None:
        """Opens these files now, so that they can still be read after the folder is removed."""
        for name in names:
            self.read_into(name, 0, memoryview(b""))

    def read_into(self, name: str, offset: int, buffer: memoryview) -> None:
        def read() -> None:
            if (file := self._files.pop(name, None)) is None:  # a read that fails opens it anew
                file = os.open(self._folder / name, os.O_RDONLY)
                weakref.finalize(self, os.close, file)
            fill_from(file, offset, buffer)
            self._files[name] = file

        reread(self._folder / name, read)

    def is_near(self, name: str) -> bool:
        return False
