"""Brings a checkpoint or an export from a bucket to this machine, for a worker or for `load_weights`."""

import contextlib
import functools
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ddpjob.errors import Error
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.buckets.mirror import download
from ddpjob.storage.buckets.patience import OUTAGE_SECONDS, patiently
from ddpjob.storage.buckets.sharded import BucketRanges
from ddpjob.storage.manifest import FROZEN_FOLDER, Damaged
from ddpjob.storage.ranges import CheckedRanges
from ddpjob.storage.rereading import Replaced, until_not_replaced
from ddpjob.storage.store import Sharded, Store, Whole
from ddpjob.uris import is_uri

T = TypeVar("T")

_GLANCE_SECONDS = 3
_CHECKPOINT = re.compile(r"(.+?)(?:/checkpoints(?:/(named/[^/]+/[^/]+|[^/]+))?)?")


@contextlib.contextmanager
def local_copy(uri: str, patience: float) -> Iterator[Path]:
    """Of the file or the checkpoint that `uri` names, or of the newest checkpoint in an output folder."""
    Bucket(uri)  # refuses a URI that is none
    with tempfile.TemporaryDirectory(prefix="ddpjob-") as scratch:
        try:
            fetch = functools.partial(_fetch, uri.rstrip("/"), Path(scratch))
            path = until_not_replaced(uri, lambda: patiently(fetch, uri, patience))
        except Damaged as damage:
            raise Error(f"{uri} is damaged: {damage}. Use another checkpoint.") from None
        if path is None:
            raise Error(f"there is no checkpoint at {uri}. Give a checkpoint's folder, an output folder or an export.")
        yield path


def _fetch(uri: str, scratch: Path) -> Path | None:
    parent, _, name = uri.rpartition("/")
    if uri.count("/") > 2 and (entry := Bucket(parent).find(name)) is not None and entry.size:
        download(Bucket(parent), name, entry, scratch / name)
        return scratch / name
    match = _CHECKPOINT.fullmatch(uri)
    output, wanted = match.groups() if match and uri.count("/") > 2 else (uri, None)
    checkpoints = Checkpoints(Bucket(output))
    if wanted is not None:
        is_wanted = re.compile(rf"{re.escape(wanted)}(-[0-9a-f]{{8}})?").fullmatch
        matching = (each for each in checkpoints.all_folders() if is_wanted(each.path))
        if (folder := next(matching, None) or checkpoints.newest_version(wanted)) is not None:
            try:
                checkpoints.fetch(folder, scratch / "checkpoint", scratch / FROZEN_FOLDER)
            except Damaged:
                if checkpoints.was_pruned(folder):
                    raise Replaced from None
                raise
            return scratch / "checkpoint"
    # A bucket's own prefix may be named `checkpoints` too.
    for each in (Checkpoints(Bucket(uri)), *[checkpoints] * (wanted is None and output != uri)):
        if found := each.fetch_newest(scratch, logging.getLogger("ddpjob").warning, marks=False):
            return Path(found[0])
    return None


class MirroredStore(Store):
    """A worker's store in a folder that its agent mirrors. It commits locally, and resumes from the bucket too."""

    def __init__(self, output_dir: Path, uri: str) -> None:
        super().__init__(output_dir, keep=1, syncs=False)
        self._uri = uri

    def newest_step(self, can_wait: bool = True) -> int | None:
        steps = [super().newest_step(), self._ask(Checkpoints.newest_step, can_wait)]
        return max((step for step in steps if step is not None), default=None)

    def ranges_of(self, found: Sharded) -> CheckedRanges:
        return BucketRanges(found.place, self.folder.parent) if is_uri(found.place) else super().ranges_of(found)

    def named(self, name: str) -> Path:
        def fetch(remote: Checkpoints) -> None:
            if not (self.folder / name).exists() and (folder := remote.newest_version(name)) is not None:
                remote.fetch(folder, target := self.folder / folder.path, self.frozen.path)
                (self.folder / name).symlink_to(target.relative_to(self.folder))

        self._ask(fetch)
        return super().named(name)

    def sharded_named(self, name: str) -> Sharded | None:
        """From the bucket, since the other nodes cannot read this one's folder."""

        def find(remote: Checkpoints) -> Sharded | None:
            with contextlib.suppress(Damaged):
                if (folder := remote.newest_version(name)) and (manifest := remote.manifest_of(folder)).is_sharded:
                    return Sharded(f"{remote.bucket.uri}/{folder.path}", manifest)
            return None

        if (local := super().sharded_named(name)) is None and (self.folder / name).exists():
            return None
        deadline = time.monotonic() + OUTAGE_SECONDS * (local is not None)
        while (found := self._ask(find)) is None and time.monotonic() < deadline:
            time.sleep(_GLANCE_SECONDS / 10)  # the agent is still sending it
        return found

    def keep_newest(self, name: str) -> None:
        self.newest_whole(logging.getLogger("ddpjob").warning)  # another node may have committed it
        super().keep_newest(name)

    def _newest(self, warn: Callable[[str], None], damaged: Mapping[str, str] | None) -> Whole | Sharded | None:
        own, theirs = super().newest_step(), self._ask(Checkpoints.newest_step)
        if own is not None and theirs is None:
            return super()._newest(warn, damaged)
        if own is not None and theirs is not None and own >= theirs:
            with contextlib.suppress(Error):
                if not isinstance(found := super()._newest(warn, damaged), Sharded):  # other nodes must read that too
                    return found
        return self._ask(lambda remote: remote.fetch_newest(self.folder, warn, marks=True, damaged=damaged))

    def _ask(self, question: Callable[[Checkpoints], T], can_wait: bool = True) -> T:
        bucket = Bucket(self._uri) if can_wait else Bucket(self._uri, _GLANCE_SECONDS)
        return patiently(lambda: question(Checkpoints(bucket)), self._uri, OUTAGE_SECONDS * can_wait)
