"""Writes a download's files into their folder on this machine.

The job chose the files' names and links, so they cannot be trusted. Any that would lead out of the folder is refused.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddpjob.storage.buckets.client import path_in
from ddpjob.storage.manifest import Damaged, FileRecord


class Outside(Exception):
    """A name that would lead out of the folder."""


class Target:
    """Raises OSError and Outside. A file or a folder appears only once it is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        try:
            path = path_in(self.folder, name)
        except (RuntimeError, ValueError):  # a loop of links, or no name on this machine
            path = None
        if path is None:
            raise Outside
        return path

    def write(self, name: str, chunks: Iterable[bytes], record: FileRecord | None = None) -> Path:
        """Raises Damaged unless the bytes are those of `record`."""
        path, digest = self.path(name), hashlib.sha256()
        with _unfinished(path) as unfinished:
            with unfinished.open("xb") as file:
                for chunk in chunks:
                    file.write(chunk)
                    if record is not None:
                        digest.update(chunk)
            if record is not None and digest.hexdigest() != record.sha256:
                raise Damaged(f"{path.name} does not match its checksum")
        return path

    @contextlib.contextmanager
    def new_folder(self, name: str) -> Iterator["Target"]:
        with _unfinished(self.path(name)) as unfinished:
            unfinished.mkdir()
            yield Target(unfinished)

    def link(self, name: str, to: str) -> None:
        """Leaves it out if `to` is not here."""
        path, goal = self.path(name), Path(os.path.realpath(self.path(to)))
        if not goal.is_relative_to(self.folder.resolve()):
            raise Outside
        if goal.exists() and goal != path.parent.resolve() / path.name:
            with _unfinished(path) as unfinished:
                unfinished.symlink_to(os.path.relpath(goal, path.parent.resolve()))


@contextlib.contextmanager
def _unfinished(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".part-{os.urandom(4).hex()}")
    try:
        yield unfinished
        unfinished.replace(path)
    except BaseException:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.unlink(missing_ok=True)
        raise
