"""Copies the files of a node's output folder to a bucket, and back. Checkpoints are left to `checkpoints.py`.

Each node sends only what has changed on it, so nodes that write different files never get in each other's way.
"""

import contextlib
import fcntl
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ddpjob.storage.buckets import marks
from ddpjob.storage.buckets.client import PART_BYTES, Bucket, Entry, path_in

# What `Store` keeps in a `checkpoints/`. A script may put files of its own there too.
_OURS = re.compile(r"(^|/)checkpoints/(named|_frozen|(damaged-|set-aside-)?step-\d+-a\d+[^/]*|\.tmp-\d+-\w+)(/|$)")
_PASSING = re.compile(rf"(^|/)\.(probe|part)-[0-9a-f]{{8}}(/|$)|^\.?{re.escape(marks.NAME)}")
# These are of use while they are still being written. Any other file is torn until its writer has closed it.
_LOG = re.compile(r"\.(log|jsonl|csv|txt|out|err)$|tfevents")
_LOG_SECONDS, _LOG_BYTES_PER_SECOND = 5.0, 2**20
# The attribute with a file's time of change, by which a script may find its newest checkpoint.
_CHANGED = "ddpjobmtime"
_MAX_NAME_BYTES = 1024
# A file that is open for longer is no new checkpoint, and holds back no deletion.
_WRITING_SECONDS = 300


class _Look(NamedTuple):
    changed: int
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Look":
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)


class _Copy(NamedTuple):
    """A local file and an object that were equal at `time`."""

    look: _Look
    version: str
    time: float


class _Changed(Exception):
    pass


def is_mirrored(name: str) -> bool:
    return not (_OURS.search(name) or _PASSING.search(name))


def download(bucket: Bucket, name: str, entry: Entry, path: Path, on_bytes: Callable[[int], object] = int) -> None:
    """`path` changes only once all bytes are there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".part-{os.urandom(4).hex()}")
    try:
        attributes, parts = bucket.open(name, entry.size)
        with unfinished.open("xb") as file:
            for part in parts:
                on_bytes(file.write(part))
        changed = attributes.get(_CHANGED, "")
        os.utime(unfinished, ns=(int(changed[:19]) if changed.isdecimal() else int(entry.time * 1e9),) * 2)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class Mirror:
    def __init__(self, bucket: Bucket, folder: Path, warn: Callable[[str], None]) -> None:
        # The `checkpoints/` folders that the last `push` has come across.
        self.stores: list[Path] = []
        # The object that is on its way, or whose upload has failed.
        self.sending: str | None = None
        self._bucket = bucket
        self._folder = folder
        self._warn = warn
        self._copies: dict[str, _Copy] = {}
        # The files that this node has sent since it last fetched the others'.
        self._own: set[str] = set()
        self._open_since: dict[str, float] = {}
        self._warned: set[str] = set()

    def push(self, is_urgent: bool, left_out: Collection[str] = ()) -> None:
        """Unless it `is_urgent`, a log that has grown waits for its turn."""
        found = dict(self._files())
        gone, is_complete = [name for name in self._copies.keys() - found.keys() if not self._is_file(name)], True
        # Some servers cannot hold a file and a folder of one name.
        self._delete(name for name in gone if self._is_in_the_way(name))
        # In the order of writing, so that a file never arrives before one that it may refer to.
        for name, look in sorted(found.items(), key=lambda item: item[1]):
            copy = self._copies.get(name)
            if (copy and copy.look == look) or name in left_out:
                continue
            turn = max(_LOG_SECONDS, look.size / _LOG_BYTES_PER_SECOND)
            if not is_urgent and copy and _LOG.search(name) and time.monotonic() < copy.time + turn:
                continue
            try:
                if self._send(name):
                    self._open_since.pop(name, None)
                elif time.monotonic() < self._open_since.setdefault(name, time.monotonic()) + _WRITING_SECONDS:
                    is_complete = False
            except _Changed:
                is_complete = False
            except FileNotFoundError:
                if self._is_file(name):  # so it is the server that has lost the upload
                    raise
                is_complete = False
            except PermissionError as error:
                self._leave_out(name, error.strerror or "")
        # Last, and only if all is sent: a script deletes an old checkpoint once it has a new one.
        self._delete(name for name in gone if is_complete and name in self._copies)

    def notice_losses(self) -> None:
        """Has the next `push` send a new file again, if another node has meanwhile deleted its older copy of it."""
        for name in (self._own & self._copies.keys()) - self._bucket.list().keys() if self._own else ():
            del self._copies[name]

    def pull(self, left_out: Callable[[str], object] = lambda _: False, foreign: Collection[str] = ()) -> None:
        """A file that has changed here since it was last sent stays as it is, unless it is among `foreign`."""
        objects = {name: entry for name, entry in self._bucket.list().items() if is_mirrored(name)}
        local, self._own = dict(self._files()), set()

        def is_untouched(name: str) -> bool:
            sent = self._copies[name].look if name in self._copies else None
            return local.get(name) == sent or name in foreign

        for name in filter(is_untouched, self._copies.keys() - objects.keys()):
            self._remove(self._folder / name)
            del self._copies[name]
        for name, entry in objects.items():
            is_current = name in self._copies and self._copies[name].version == entry.version
            if is_current or left_out(name) or not is_untouched(name) or not (path := path_in(self._folder, name)):
                continue
            # Some tools store an empty object for each folder.
            if not entry.size and any(other.startswith(f"{name}/") for other in objects):
                continue
            with contextlib.suppress(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError):
                download(self._bucket, name, entry, path)
                self._copies[name] = _Copy(_Look.of(path.stat()), entry.version, time.monotonic())

    def _files(self) -> Iterator[tuple[str, _Look]]:
        stores = []
        for parent, folders, files in os.walk(self._folder):
            here = Path(parent)
            prefix = f"{here.relative_to(self._folder)}/".removeprefix("./")
            stores += [here] * (here.name == "checkpoints" and here != self._folder)
            folders[:] = [folder for folder in folders if is_mirrored(prefix + folder)]
            for link in (prefix + each for each in folders if (here / each).is_symlink() and here not in stores):
                self._leave_out(link, "it is a link to a folder")
            for name in filter(is_mirrored, (prefix + file for file in files)):
                if not name.isprintable() or len((self._bucket.prefix + name).encode()) > _MAX_NAME_BYTES:
                    self._leave_out(ascii(name), "an object cannot have that name")
                    continue
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := (self._folder / name).stat()).st_mode):
                        yield name, _Look.of(status)
        self.stores = stores

    def _send(self, name: str) -> bool:
        """False if the file is still being written."""
        with (self._folder / name).open("rb") as file:
            look, is_log = _Look.of(os.fstat(file.fileno())), _LOG.search(name)
            if not is_log and _is_being_written(file):
                return False
            has_changed = False

            def parts() -> Iterator[bytes]:
                nonlocal has_changed
                for start in range(0, look.size, PART_BYTES):
                    part = file.read(wanted := min(PART_BYTES, look.size - start))
                    if len(part) < wanted or (not is_log and _Look.of(os.fstat(file.fileno())) != look):
                        has_changed = True
                        raise _Changed
                    yield part

            self.sending = name
            try:
                data = parts() if look.size > PART_BYTES else b"".join(parts())
                version = self._bucket.put(name, data, look.size, {_CHANGED: str(look.changed)})
            except OSError:
                if has_changed:
                    raise _Changed from None
                raise
            self._copies[name], self.sending = _Copy(look, version, time.monotonic()), None
        self._own.add(name)
        return True

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)  # noqa: PTH113  # which, unlike Path's, never raises

    def _is_in_the_way(self, name: str) -> bool:
        return (self._folder / name).is_dir() or any(self._is_file(str(parent)) for parent in Path(name).parents)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            if (entry := self._bucket.find(name)) is not None and entry.version == self._copies[name].version:
                self._bucket.delete([name])  # but not what another node has written since
            del self._copies[name]

    def _remove(self, path: Path) -> None:
        """With the folders that this leaves empty, since a script may take an empty one for its newest checkpoint."""
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in path.relative_to(self._folder).parents[:-1]:
                (self._folder / parent).rmdir()

    def _leave_out(self, name: str, reason: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            self._warn(f"{name} is not kept in {self._bucket.uri}: {reason}")


def _is_being_written(file: IO[bytes]) -> bool:
    """Linux grants a read lease only on a file that no process has open for writing."""
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default signal for a broken lease would end us
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
