"""Checkpoints on a volume and in a bucket, behind the same few calls."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import pytest

from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.manifest import verify
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store


def contents(step, size=100):
    return {"state.pt": [str(step).encode()], "model.safetensors": [bytes([step % 256]) * size] * 4}


class OnVolume:
    def __init__(self, folder):
        self._output, self._checkpoints = folder, folder / "checkpoints"

    def commit(self, step, attempt=1, keep=2, name=None, taken_at=None, size=100):
        """Returns the folder that stands for it."""
        store, stamp = Store(self._output, keep), Stamp(step, attempt, taken_at or time.time())
        if name is not None:
            return store.commit_named(name, stamp, contents(step, size))
        return store.commit(stamp, contents(step, size))[1].name

    def newest(self, warn=pytest.fail):
        return Store(self._output).newest_whole(warn)

    def named(self, name):
        return verify(self._checkpoints / name)

    def folders(self):
        return sorted({str(path.parent.relative_to(self._checkpoints)) for path in self._files()})

    def change(self, file, edit):
        path = self._checkpoints / file
        path.unlink() if (data := edit(path.read_bytes())) is None else path.write_bytes(data)

    def is_torn(self):
        return any(self._checkpoints.rglob(".tmp-*"))

    def _files(self):
        return [path for path in self._checkpoints.rglob("*") if path.is_file()]


class InBucket:
    """Each call is that of a new node, which has nothing of its own."""

    def __init__(self, uri, scratch):
        self.uri, self._scratch = uri, scratch

    def commit(self, step, attempt=1, keep=2, name=None, taken_at=None, size=100):
        with tempfile.TemporaryDirectory(dir=self._scratch) as node:
            OnVolume(Path(node)).commit(step, attempt, keep, name, taken_at, size)
            return self._remote(keep).send(Store(Path(node)).latest()[name], name).path

    def newest(self, warn=pytest.fail):
        return self._remote().fetch_newest(Path(tempfile.mkdtemp(dir=self._scratch)), warn, marks=True)

    def named(self, name):
        remote, node = self._remote(), Path(tempfile.mkdtemp(dir=self._scratch))
        return remote.fetch(remote.newest_version(name), node / name, node)

    def folders(self):
        return sorted({name.rpartition("/")[0] for name in self._remote().bucket.list()})

    def change(self, file, edit):
        bucket = self._remote().bucket
        bucket.delete([file]) if (data := edit(bucket.read(file))) is None else bucket.put(file, data)

    def is_torn(self):
        return any(not folder.counts for folder in self._remote().all_folders())

    def _remote(self, keep=1):
        return Checkpoints(Bucket(self.uri), keep)


def save(place, environment, steps, attempt, started, size=50_000):
    os.environ.update(environment)
    for step in steps:
        place.commit(step, attempt, keep=1, size=size)
        while True:  # as an agent does. A writer that is further may sweep this one's files away
            with contextlib.suppress(FileNotFoundError):
                place.commit(step, attempt, name="best", size=size)
                break
        started.set()
