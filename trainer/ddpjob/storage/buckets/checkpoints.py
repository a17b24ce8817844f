"""Sends checkpoints to a bucket, fetches them, and deletes old ones. Each is committed to a local folder first.

On a volume a rename makes a checkpoint appear whole, but a bucket cannot rename. So the manifest is written last and
deleted first, and a folder counts only while it has one. A folder's name ends in its manifest's checksum, which keeps
writers apart. A writer deletes only folders that come before its own, so two writers never delete each other's. The
versions of a named checkpoint are in order of time, and the other checkpoints in order of step and attempt.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ddpjob.errors import Error
from ddpjob.storage.buckets.client import Bucket, Entry
from ddpjob.storage.manifest import (
    FROZEN_FOLDER,
    FROZEN_LIST,
    MANIFEST,
    Damaged,
    FileRecord,
    Manifest,
    check_file,
    frozen_files,
    parse_manifest,
    read_frozen_list,
)
from ddpjob.storage.store import Sharded, Whole

# An object of this name in a folder keeps it from counting as a checkpoint, and from being deleted.
DAMAGED, SET_ASIDE = "damaged", "set-aside"
# Written first to a named checkpoint's folder, which has no manifest yet to tell the time of its state.
_TAKEN_AT = "taken-at"
_FILE = re.compile(r"((?:named/([^/]+)/)?step-(\d+)-a(\d+)(?:-[0-9a-f]{8})?)/([^/]+)")
_UNUSED_SECONDS = 3600


@dataclass(order=True)
class Folder:
    step: int
    attempt: int
    # Below `checkpoints/`.
    path: str
    # Of a named checkpoint.
    name: str | None = field(compare=False)
    files: dict[str, Entry] = field(compare=False, default_factory=dict)

    @property
    def is_marked(self) -> bool:
        return DAMAGED in self.files or SET_ASIDE in self.files

    @property
    def counts(self) -> bool:
        return MANIFEST in self.files and not self.is_marked


class Checkpoints:
    def __init__(self, output: Bucket, keep: int = 1) -> None:
        self.bucket = output.at("checkpoints")
        self._keep = keep
        self._objects: dict[str, Entry] = {}

    def folders(self, name: str | None = None) -> list[Folder]:
        """The versions of a named checkpoint, or else the others. Highest step first, and unfinished ones too."""
        return [folder for folder in self.all_folders() if folder.name == name]

    def all_folders(self) -> list[Folder]:
        self._objects = self.bucket.list()
        found: dict[str, Folder] = {}
        for key, entry in self._objects.items():
            if match := _FILE.fullmatch(key):
                path, name, step, attempt, file = match.groups()
                found.setdefault(path, Folder(int(step), int(attempt), path, name)).files[file] = entry
        return sorted(found.values(), reverse=True)

    def newest_step(self) -> int | None:
        return next((folder.step for folder in self.folders() if folder.counts), None)

    def newest_version(self, name: str) -> Folder | None:
        """By the time of its state, since a name may go back to an earlier step."""
        versions = [folder for folder in self.folders(name) if folder.counts]
        newest = max(versions, key=self._time_of, default=None)
        return self.newest_version(name) if any(map(self.was_pruned, versions)) else newest

    def was_pruned(self, folder: Folder) -> bool:
        """Whether its manifest has gone since the listing. Then a newer checkpoint is there."""
        return MANIFEST in folder.files and self.bucket.find(f"{folder.path}/{MANIFEST}") is None

    def send(self, local: Path, name: str | None = None) -> Folder:
        """Returns the checkpoint that stands for `local`, which is another if the bucket is that far already."""
        with contextlib.ExitStack() as stack:
            text = (local / MANIFEST).read_bytes()
            manifest = parse_manifest(text, local)
            # All at once, since the next commit removes the local folder.
            files = {file: stack.enter_context((local / file).open("rb")) for file in manifest.files}
            frozen = list(frozen_files(local))
            own = f"step-{manifest.step}-a{manifest.attempt}-{hashlib.sha256(text).hexdigest()[:8]}"
            own = own if name is None else f"named/{name}/{own}"
            if (later := self.as_far_as(manifest, name)) is not None:
                return later
            for path in frozen:
                self._send_frozen(path)
            self.begin(own, manifest, name)
            for file, opened in files.items():
                self._put(f"{own}/{file}", opened)
        self.bucket.put(f"{own}/{MANIFEST}", text)
        return self.settle(own, manifest, name)

    def begin(self, own: str, manifest: Manifest, name: str | None) -> None:
        """Before any file goes to the folder `own`."""
        if name is not None:
            self.bucket.put(f"{own}/{_TAKEN_AT}", f"{manifest.time}\n".encode())

    def settle(self, own: str, manifest: Manifest, name: str | None) -> Folder:
        """Once the folder `own` has its manifest: checks that it is still whole, and removes what it outdates."""
        folders = self.folders(name)
        if (sent := next((each for each in folders if each.path == own and self._has_all_files(each)), None)) is None:
            if (later := self.as_far_as(manifest, name)) is None:
                raise OSError(errno.ENOENT, "its objects were deleted while it was written")
            self._remove(each for each in folders if each.path == own)  # a writer that is further has swept it away
            return later
        if sent.counts:  # a job that went back may have set it aside already
            self._prune(sent, manifest, folders)
        self._sweep_frozen(sent.files[MANIFEST].time)
        return sent

    def as_far_as(self, manifest: Manifest, name: str | None) -> Folder | None:
        """A checkpoint that makes this one needless."""
        for folder in (each for each in self.folders(name) if each.counts):
            is_as_far = folder.step >= manifest.step if name is None else self._time_of(folder) >= manifest.time
            if is_as_far and self._has_all_files(folder):
                return folder
        return None

    def fetch_newest(
        self, into: Path, warn: Callable[[str], None], marks: bool, damaged: Mapping[str, str] | None = None
    ) -> Whole | Sharded | None:
        """To `into`, a local `checkpoints/`. None only if there is no checkpoint at all, as on a volume.

        With `marks`, a damaged one no longer keeps the steps up to its own from being sent. With `damaged`, a sharded
        one stays in the bucket, as for `Store.newest_to_resume`.
        """
        problems = []
        for folder in self.folders():
            if MANIFEST not in folder.files or SET_ASIDE in folder.files:
                continue
            try:
                if damaged is not None and (manifest := self.manifest_of(folder)).is_sharded:
                    if (uri := f"{self.bucket.uri}/{folder.path}") in damaged:
                        raise Damaged(damaged[uri])
                    return Sharded(uri, manifest)
                target = into / f"step-{folder.step}-a{folder.attempt}"
                return target, self.fetch(folder, target, into / FROZEN_FOLDER)
            except Damaged as damage:
                if self.was_pruned(folder):
                    return self.fetch_newest(into, warn, marks, damaged)
                problems.append(f"{folder.path}: {damage}")
                warn(f"skipping the damaged checkpoint {self.bucket.uri}/{folder.path}: {damage}")
                if marks:
                    self.bucket.put(f"{folder.path}/{DAMAGED}", f"{damage}\n".encode())
        if problems:
            raise Error(
                f"every checkpoint in {self.bucket.uri} is damaged ({'; '.join(problems[:3])}). "
                "Restore one from a backup, or choose another URI to start from step 0."
            )
        return None

    def fetch(self, folder: Folder, target: Path, frozen_folder: Path) -> Manifest:
        """Checks every byte on its way. Raises Damaged, and then leaves `target` as it was."""
        manifest = self.manifest_of(folder)
        unfinished = target.with_name(f".tmp-{folder.step}-{uuid.uuid4().hex}")
        unfinished.mkdir(parents=True)
        try:
            for file, record in manifest.files.items():
                self._fetch_file(f"{folder.path}/{file}", record, unfinished / file)
            for record in self._frozen_of(folder):
                self._fetch_frozen(record, frozen_folder, unfinished / ".frozen")
            (unfinished / MANIFEST).write_bytes(self._read(f"{folder.path}/{MANIFEST}"))
            shutil.rmtree(target, ignore_errors=True)
            unfinished.rename(target)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return manifest

    def manifest_of(self, folder: Folder) -> Manifest:
        """Raises Damaged."""
        manifest = parse_manifest(self._read(f"{folder.path}/{MANIFEST}"), f"{self.bucket.uri}/{folder.path}")
        if manifest.step != folder.step:
            raise Damaged(f"{MANIFEST} says step {manifest.step}")
        return manifest

    def _has_all_files(self, folder: Folder) -> bool:
        """By their sizes in the last listing."""
        with contextlib.suppress(Damaged):
            needed = {f"{folder.path}/{file}": record for file, record in self.manifest_of(folder).files.items()}
            needed |= {f"{FROZEN_FOLDER}/{record.frozen_name}": record for record in self._frozen_of(folder)}
            return all(key in self._objects and self._objects[key].size == each.size for key, each in needed.items())
        return False

    def _prune(self, own: Folder, manifest: Manifest, folders: list[Folder]) -> None:
        others = [each for each in folders if each != own and not each.is_marked]
        unfinished = [each for each in others if not each.counts and self._comes_before(each, own, manifest)]
        if own.name is None:
            outdated = [each for each in others if each.counts and each < own][self._keep - 1 :]
        else:
            outdated = [each for each in others if each.counts and self._time_of(each) < manifest.time]
        self._remove([*outdated, *unfinished])

    def _comes_before(self, unfinished: Folder, own: Folder, manifest: Manifest) -> bool:
        """If it does not, its writer may be about to finish it and to delete `own`."""
        if own.name is not None:
            with contextlib.suppress(Damaged, ValueError):  # half deleted, so nobody will finish it
                return float(self._read(f"{unfinished.path}/{_TAKEN_AT}")) < manifest.time
        return unfinished < own

    def _remove(self, folders: Iterable[Folder]) -> None:
        for folder in folders:
            self.bucket.delete(f"{folder.path}/{file}" for file in sorted(folder.files, key=MANIFEST.__ne__))

    def _put(self, key: str, file: IO[bytes]) -> None:
        self.bucket.put(key, file, os.fstat(file.fileno()).st_size)

    def _send_frozen(self, path: Path) -> None:
        for each in filter(Path.exists, (path, path.with_suffix(".edited"))):
            key = f"{FROZEN_FOLDER}/{each.name}"
            if key not in self._objects or self._objects[key].size != each.stat().st_size:
                with each.open("rb") as file:
                    self._put(key, file)

    def _sweep_frozen(self, now: float) -> None:
        """`now` is by the bucket's clock."""
        frozen = {key: entry for key, entry in self._objects.items() if key.startswith(f"{FROZEN_FOLDER}/")}
        if len({Path(key).stem for key in frozen}) < 2:
            return
        with contextlib.suppress(Damaged):  # in doubt, all files stay
            listed = {record.sha256 for folder in self.all_folders() for record in self._frozen_of(folder)}
            old = (key for key, entry in frozen.items() if entry.time < now - _UNUSED_SECONDS)
            self.bucket.delete(key for key in old if Path(key).stem not in listed)

    def _frozen_of(self, folder: Folder) -> list[FileRecord]:
        return read_frozen_list(self._read(f"{folder.path}/{FROZEN_LIST}")) if FROZEN_LIST in folder.files else []

    def _fetch_frozen(self, record: FileRecord, folder: Path, unfinished: Path) -> None:
        path = folder / record.frozen_name
        try:
            check_file(path, record, path.name)
        except Damaged:
            self._fetch_file(f"{FROZEN_FOLDER}/{path.name}", record, unfinished)
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.replace(path)
        if f"{FROZEN_FOLDER}/{record.sha256}.edited" in self._objects:
            path.with_suffix(".edited").touch()

    def _fetch_file(self, key: str, record: FileRecord, path: Path) -> None:
        name = key.rpartition("/")[2]
        if key in self._objects and (size := self._objects[key].size) != record.size:
            raise Damaged(f"{name} has {size} bytes instead of {record.size}")
        with path.open("wb") as file, _as_damage(name):
            download_checked(self.bucket, key, record, file)

    def _read(self, key: str) -> bytes:
        with _as_damage(key.rpartition("/")[2]):
            return self.bucket.read(key)

    def _time_of(self, folder: Folder) -> float:
        try:
            return self.manifest_of(folder).time
        except Damaged:
            return 0.0


def download_checked(bucket: Bucket, key: str, record: FileRecord, file: IO[bytes]) -> None:
    digest = hashlib.sha256()
    for part in bucket.open(key, record.size)[1]:
        digest.update(part)
        file.write(part)
    if digest.hexdigest() != record.sha256:
        raise Damaged(f"{key.rpartition('/')[2]} does not match its checksum")


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """Only a missing object. A server that does not answer says nothing about a checkpoint."""
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None
