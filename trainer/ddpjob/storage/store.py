"""Manages a run's `checkpoints/` folder: commits checkpoints, finds the newest whole one, and deletes old ones.

Several agents may write here at once, and any of them may be killed at any moment. So a checkpoint's folder appears and
disappears only by a rename, and is never rewritten.
"""

import contextlib
import errno
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ddpjob.errors import Error
from ddpjob.storage import pulse, shares
from ddpjob.storage.frozen_folder import FrozenFolder
from ddpjob.storage.manifest import CHUNK_BYTES, MANIFEST, Damaged, Manifest, frozen_files, read_manifest, verify
from ddpjob.storage.ranges import CheckedRanges, FolderRanges
from ddpjob.storage.rereading import Unreadable, reread
from ddpjob.storage.stamps import Contents, Share, Stamp
from ddpjob.storage.syncing import sync, write_file

Whole = tuple[Path, Manifest]

# A copy of a bucket has the longer names.
_COMMITTED = re.compile(r"step-(\d+)-a(\d+)(-[0-9a-f]{8})?")
_UNFINISHED = re.compile(r"\.tmp-(\d+)-\w+")
_NAME = re.compile(r"(?!step-|named$)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def check_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Error(
            f"{name!r} cannot name a checkpoint. Use up to 64 letters, digits, '.', '_' and '-', "
            "other than 'named' and 'step-...'."
        )


class Sharded(NamedTuple):
    """A sharded checkpoint whose files are still to be checked. The ranks divide that work among them."""

    # A folder or a URI.
    place: str
    manifest: Manifest


class Store:
    def __init__(self, output_dir: Path, keep: int = 1, syncs: bool = True) -> None:
        """A folder that ends with its node, since a bucket has the original, gains nothing from `syncs`.

        A rank's share of a sharded checkpoint stays in such a folder only until it has been sent on.
        """
        self.folder = output_dir / "checkpoints"
        self.frozen = FrozenFolder(self.folder)
        self._keep = keep
        self._syncs = syncs

    def newest_whole(self, warn: Callable[[str], None]) -> Whole | None:
        """None only if there is no checkpoint at all: a run never starts over because of damage.

        Raises Unreadable rather than go back to an earlier checkpoint over a read error.
        """
        found = self._newest(warn, None)
        assert not isinstance(found, Sharded)
        return found

    def newest_to_resume(self, warn: Callable[[str], None], damaged: Mapping[str, str]) -> Whole | Sharded | None:
        """As `newest_whole`, but it reads no shard. `damaged` has the cause for each sharded one that is not whole."""
        return self._newest(warn, damaged)

    def ranges_of(self, found: Sharded) -> CheckedRanges:
        return FolderRanges(Path(found.place))

    @property
    def is_mirrored(self) -> bool:
        return not self._syncs

    def has_unsent(self) -> bool:
        """A rank's share still waits for the bucket."""
        return self.is_mirrored and bool(shares.waiting_in(self.folder))

    def newest_step(self, can_wait: bool = True) -> int | None:
        """By name alone: that checkpoint may be damaged. `can_wait` is for a store that may be away for a while."""
        return next((step for step, _ in _newest_first(self.folder)), None)

    def named(self, name: str) -> Path:
        """It need not exist."""
        return self.folder / name

    def sharded_named(self, name: str) -> Sharded | None:
        """None unless there is a checkpoint of that name, and it is sharded."""
        with contextlib.suppress(Damaged):
            if (manifest := read_manifest(self.folder / name)).is_sharded:
                return Sharded(str(self.folder / name), manifest)
        return None

    def latest(self) -> dict[str | None, Path]:
        """The folder of each named checkpoint, and under None that of the newest other one."""
        links = (self.folder / versions.name for versions in self.folder.glob("named/*"))
        found: dict[str | None, Path] = {}
        if listed := _newest_first(self.folder):
            found[None] = listed[0][1]
        found.update((link.name, self.folder / link.readlink()) for link in links if link.is_symlink())
        return found

    def commit(self, stamp: Stamp, contents: Contents) -> tuple[int, Path] | None:
        """Returns the newest checkpoint's step and folder, and writes nothing if the volume is that far already.

        For a rank's share it returns None, unless that was the last one missing.
        Raises OSError or Unreadable if the volume refuses, with every earlier checkpoint left in place.
        """
        if later := self._whole_from(stamp.step):
            return later
        target = self.folder / stamp.folder_name
        try:
            if not self._put(target, stamp, contents):
                return None
        except OSError:
            # Another node may have committed the same or a later step, and swept our unfinished folder away.
            if later := self._whole_from(stamp.step):
                return later
            raise
        listed = _newest_first(self.folder)
        if (stamp.step, target) not in listed:  # a job that went back has set it aside, or a later commit has pruned it
            return stamp.step, target
        # Only what sorts before our own, so two writers never remove each other's. What sorts after it does not count
        # toward `keep` either: it may be damaged, and skipped by the resume.
        older = [folder for _, folder in listed if _order_of(folder) < _order_of(target)]
        _sweep(self.folder, stamp.step, [*older[self._keep - 1 :], *_replaced_by(target, listed)])
        self.frozen.sweep(target)
        return stamp.step, target

    def commit_named(self, name: str, stamp: Stamp, contents: Contents) -> None:
        """`checkpoints/<name>` is a link, since a link can be replaced in one move and a folder cannot."""
        link, versions = self.folder / name, self.folder / "named" / name
        target = versions / f"{stamp.folder_name}-{uuid.uuid4().hex[:8]}"
        if not self._put(target, stamp, contents):
            return
        if _time_of(link) > stamp.time:  # a late commit from an old attempt
            _discard(target)
            return
        newest: tuple[float, Path] | None = stamp.time, target
        while newest is not None:  # another writer may have linked a newer one, and removed ours, since we looked
            fresh = versions / f".link-{uuid.uuid4().hex}"
            fresh.symlink_to(newest[1].relative_to(self.folder))
            if link.is_dir() and not link.is_symlink():  # a copy of the output folder that followed links
                link.rename(versions / f"step-copied-{uuid.uuid4().hex[:8]}")
            fresh.replace(link)
            newest = max(_versions_after(newest[0], versions), default=None)
        sync(self.folder)
        _sweep(versions, stamp.step, [old for old in versions.glob("step-*") if _is_older(old, stamp)])

    def keep_newest(self, name: str) -> None:
        """Copies the newest checkpoint to a named one, which later commits leave alone. Raises OSError or Error."""
        if (found := self._whole_from(0)) is not None:
            manifest = read_manifest(found[1])
            contents = {file: _chunks_of(found[1] / file) for file in manifest.files}
            self.commit_named(name, Stamp(manifest.step, manifest.attempt, manifest.time), contents)

    def _newest(self, warn: Callable[[str], None], damaged: Mapping[str, str] | None) -> Whole | Sharded | None:
        listed = _newest_first(self.folder)
        problems = []
        for step, folder in listed:
            try:
                if damaged is None or not (manifest := read_manifest(folder)).is_sharded or manifest.step != step:
                    return folder, _verify_at(step, folder)
                if str(folder) in damaged:
                    raise Damaged(damaged[str(folder)])
                return Sharded(str(folder), manifest)
            except Damaged as damage:
                if not reread(folder, folder.exists):  # pruned under us, so a newer one is there
                    return self._newest(warn, damaged)
                problems.append(f"{folder.name}: {damage}")
                warn(f"skipping the damaged checkpoint {folder}: {damage}")
        if listed:
            raise Error(
                f"every checkpoint in {self.folder} is damaged ({'; '.join(problems[:3])}). "
                "Restore one from a backup, or move the folder away to start from step 0."
            )
        return None

    def _put(self, target: Path, stamp: Stamp, contents: Contents) -> bool:
        """False if the checkpoint still lacks another rank's share, or another writer has completed it."""
        if stamp.share is None:
            _write(target, stamp, contents, self._syncs)
            return True
        unfinished = shares.unfinished_folder(target.parent, stamp.step, stamp.share)
        earlier = _unfinished_in(target.parent, stamp.step - 1) if target.parent.is_dir() else []
        if self.is_mirrored:
            for sent in earlier:
                with contextlib.suppress(OSError):  # it still has files to send
                    sent.rmdir()
            shares.add(unfinished, stamp, stamp.share, contents, syncs=False)
            return False
        # While one node cannot write, the others' shares would pile up. Only the last set may still be on its way.
        for abandoned in earlier[:-1]:
            _discard(abandoned)
        try:
            shares.add(unfinished, stamp, stamp.share, contents, syncs=True)
        except OSError:
            for abandoned in earlier[-1:]:
                _discard(abandoned)
            raise
        return _complete(unfinished, target, stamp.step, stamp.share)

    def _whole_from(self, step: int) -> tuple[int, Path] | None:
        """A whole checkpoint of `step` or later."""
        for found, folder in _newest_first(self.folder):
            if found >= step and _is_whole(found, folder):
                return found, folder
        return None


def _newest_first(folder: Path) -> list[tuple[int, Path]]:
    try:
        entries = reread(folder, lambda: list(folder.iterdir()))
    except FileNotFoundError:
        return []
    committed = sorted((entry for entry in entries if _COMMITTED.fullmatch(entry.name)), key=_order_of, reverse=True)
    return [(_order_of(entry)[0], entry) for entry in committed]


def _order_of(folder: Path) -> tuple[int, int]:
    step, attempt = re.findall(r"\d+", folder.name)[:2]
    return int(step), int(attempt)


def _verify_at(step: int, folder: Path) -> Manifest:
    manifest = verify(folder)
    if manifest.step != step:
        raise Damaged(f"{MANIFEST} says step {manifest.step}")
    return manifest


def _is_whole(step: int, folder: Path) -> bool:
    try:
        _verify_at(step, folder)
    except Damaged:
        return False
    return True


def _time_of(folder: Path) -> float:
    try:
        return read_manifest(folder).time
    except Damaged:
        return 0.0


def _is_older(folder: Path, stamp: Stamp) -> bool:
    try:
        return _time_of(folder) < stamp.time
    except Unreadable:  # in doubt it stays
        return False


def _replaced_by(own: Path, listed: list[tuple[int, Path]]) -> Iterator[Path]:
    """The damaged checkpoints of the same step, which would otherwise be taken for the newest."""
    with contextlib.suppress(Unreadable):
        for step, folder in listed:
            if step == _order_of(own)[0] and folder != own and not _is_whole(step, folder):
                yield folder


def _versions_after(time: float, versions: Path) -> Iterator[tuple[float, Path]]:
    for folder in versions.glob("step-[0-9]*-a[0-9]*"):
        with contextlib.suppress(Unreadable):
            if (own := _time_of(folder)) > time and _is_whole(_order_of(folder)[0], folder):
                yield own, folder


def _is_taken(target: Path, step: int, suffix: str | None = None) -> bool:
    """By a whole checkpoint. A damaged one is moved out of the way.

    The writers of one set move it to the same name. So a late one fails, and cannot move the new checkpoint instead.
    """
    if not target.exists():
        return False
    if _is_whole(step, target):
        return True
    aside = target.with_name(f"damaged-{target.name}-{suffix or uuid.uuid4().hex[:8]}")
    try:
        target.rename(aside)
    except OSError:
        if not aside.exists():
            raise
        return True
    return False


def _complete(unfinished: Path, target: Path, step: int, share: Share) -> bool:
    with contextlib.suppress(FileNotFoundError):  # another writer has found all receipts too, and was first
        if shares.seal(unfinished, share) and not _is_taken(target, step, share.suffix):
            unfinished.rename(target)
            shares.tidy(target)
            sync(target.parent)
            return True
    return False


def _write(target: Path, stamp: Stamp, contents: Contents, syncs: bool) -> None:
    if _is_taken(target, stamp.step):
        return
    unfinished = target.with_name(f".tmp-{stamp.step}-{uuid.uuid4().hex}")
    unfinished.mkdir(parents=True)
    try:
        files = {name: write_file(unfinished / name, chunks, syncs) for name, chunks in contents.items()}
        _check_frozen(unfinished)
        manifest = Manifest(stamp.step, stamp.attempt, stamp.time, files)
        write_file(unfinished / MANIFEST, [manifest.as_json().encode()], syncs)
        if syncs:
            sync(unfinished)
        unfinished.rename(target)
    except BaseException:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise
    if syncs:
        sync(target.parent)


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _check_frozen(folder: Path) -> None:
    """A checkpoint without its frozen weights must not push out an earlier one."""
    try:
        for path, record in frozen_files(folder).items():
            if not path.exists() or path.stat().st_size != record.size:
                raise Damaged(f"the file of its frozen weights, {path}, is missing or cut short")
    except Damaged as damage:
        raise OSError(errno.ENOENT, str(damage)) from None


def _sweep(parent: Path, step: int, outdated: list[Path]) -> None:
    """Removes `outdated`, and what killed commits and sweeps of steps up to `step` left behind."""
    for folder in outdated + _unfinished_in(parent, step):
        _discard(folder)


def _unfinished_in(parent: Path, up_to_step: int) -> list[Path]:
    """Lowest step first."""
    matches = filter(None, (_UNFINISHED.fullmatch(entry.name) for entry in parent.iterdir()))
    return [parent / name for step, name in sorted((int(each[1]), each[0]) for each in matches) if step <= up_to_step]


def _discard(folder: Path) -> None:
    pulse.beat()
    with contextlib.suppress(OSError):  # another agent was first
        shutil.rmtree(folder.rename(folder.with_name(f".tmp-0-{uuid.uuid4().hex}")))
