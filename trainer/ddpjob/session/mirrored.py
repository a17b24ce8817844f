"""Helps a worker whose job keeps its output in a bucket.

Each node then writes to a local folder of its own, which its agent mirrors to the bucket. This module maps local paths
to URIs, and lets a rank wait until rank 0's files have reached the bucket.
"""

import contextlib
import json
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

from ddpjob.session.group import Group
from ddpjob.storage.buckets import marks
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.buckets.patience import OUTAGE_SECONDS, patiently
from ddpjob.storage.buckets.reading import MirroredStore
from ddpjob.storage.store import Store
from ddpjob.wire.settings import JobSettings

_ASKED, _ANSWER = "ddpjob/marks/asked", "ddpjob/marks/answer"
_POLL_SECONDS, _LAST_ANSWER_SECONDS = 0.2, 5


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


class Marks:
    """Lets any rank wait until all that rank 0's node has written so far is in the bucket.

    The rank asks through the process group's store. Rank 0 may be anywhere in its script, so a thread answers for it.
    """

    def __init__(self, group: Group, settings: JobSettings) -> None:
        self._group = group
        self._uri, self._folder = settings.output_uri or "", Path(settings.output_dir or "")
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._answer, name="ddpjob-marks", daemon=True)
        if self._uri and group.is_main and group.size > 1:
            self._thread.start()

    def wait(self) -> None:
        """Raises Error."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        with contextlib.suppress(dist.DistNetworkError):  # rank 0's node had the store, and has sent all and left
            mark = patiently(self._ask, self._uri, 0)
            patiently(lambda: marks.wait_for(Bucket(self._uri), mark, deadline), self._uri, OUTAGE_SECONDS)

    def close(self) -> None:
        """Rank 0's last answer holds for all later questions."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_ANSWER_SECONDS)

    def _ask(self) -> str:
        if self._group.size == 1:
            return marks.leave(self._folder)
        store = self._group.store
        number = store.add(_ASKED, 1)
        while not (store.check([_ANSWER]) and (answer := json.loads(store.get(_ANSWER)))[0] >= number):
            time.sleep(_POLL_SECONDS / 4)
        return str(answer[1])

    def _answer(self) -> None:
        store, answered, is_last = self._group.store, 0, False
        with contextlib.suppress(RuntimeError):  # the store has gone
            while not is_last:
                is_last = self._closing.wait(_POLL_SECONDS)
                if (asked := sys.maxsize if is_last else store.add(_ASKED, 0)) > answered:
                    with contextlib.suppress(OSError):  # the checkpoints report a full disk
                        store.set(_ANSWER, json.dumps([asked, marks.leave(self._folder)]))
                        answered = asked
