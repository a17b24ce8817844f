"""A worker's view of an output folder that its agent mirrors to a bucket. Each node has a folder of its own."""

import contextlib
import time
from pathlib import Path

import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.storage.buckets import marks
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.buckets.reading import OUTAGE_SECONDS, MirroredStore, patiently
from ddpjob.storage.store import Store
from ddpjob.wire.settings import JobSettings

_MARK_KEY = "ddpjob/mark"


def uri_of(path: Path, settings: JobSettings) -> str | None:
    """None for a path that is not mirrored."""
    if settings.output_uri is None or settings.output_dir is None:
        return None
    whole, root = path.parent.resolve() / path.name, Path(settings.output_dir).resolve()
    return "/".join([settings.output_uri, *whole.relative_to(root).parts]) if whole.is_relative_to(root) else None


def store_for(folder: Path, settings: JobSettings) -> Store:
    uri = uri_of(folder, settings)
    return Store(folder, settings.checkpoint_keep) if uri is None else MirroredStore(folder, uri)


def on_this_node(folders: tuple[Path, Path], group: Group, settings: JobSettings) -> tuple[Path, Path]:
    """Rank 0's folders, as this node has them. Collective."""
    if settings.output_uri is None or settings.output_dir is None:
        return folders
    theirs, ours = group.decide(0, lambda: settings.output_dir), Path(settings.output_dir)
    shared, own = (ours / each.relative_to(theirs) if each.is_relative_to(theirs) else each for each in folders)
    with contextlib.suppress(OSError):  # the first commit says what is wrong
        own.mkdir(parents=True, exist_ok=True)
    return shared, own


def leave_mark(group: Group, settings: JobSettings) -> str | None:
    """On rank 0, after it has saved something that any rank may load."""
    if settings.output_uri is None or settings.output_dir is None:
        return None
    try:
        mark = marks.leave(Path(settings.output_dir))
    except OSError as error:
        raise Error(f"cannot write to {settings.output_dir}: {error.strerror}. Free some of the node's disk.") from None
    if group.size > 1:
        group.store.set(_MARK_KEY, mark)
    return mark


def wait_for_rank_0s_files(group: Group, settings: JobSettings) -> None:
    """Until they are in the bucket. Raises Error."""
    uri, deadline = settings.output_uri or "", time.monotonic() + OUTAGE_SECONDS
    with contextlib.suppress(dist.DistNetworkError):  # rank 0's node hosted the store, and has sent all and finished
        mark = leave_mark(group, settings) if group.is_main else group.store.get(_MARK_KEY).decode()
        patiently(lambda: marks.wait_for(Bucket(uri), mark or "", deadline), uri, OUTAGE_SECONDS)
