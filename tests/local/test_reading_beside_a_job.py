"""A running job replaces its checkpoints while others read them. A reader gets one whole checkpoint, never a mix."""

import itertools
import shutil

import pytest
import torch
from torch import nn

import ddpjob
from ddpjob import exporting
from ddpjob.state import trees, weight_files
from ddpjob.storage.buckets import checkpoints
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import PART_BYTES, Bucket
from ddpjob.storage.buckets.reading import local_copy
from ddpjob.storage.manifest import read_manifest
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from support import sharded
from support.stores import InBucket
from support.trainee import assert_same_bits
from support.workers import on_one_worker


class Counter(nn.Module):
    """Its count is in both files of a checkpoint: as a tensor, and as a plain number."""

    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()))

    def get_extra_state(self):
        return int(self.count)

    def set_extra_state(self, _):
        pass


def before_the_first_call(monkeypatch, owner, name, action):
    plain = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, plain)
        action()
        return plain(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("path", ["out", "out/checkpoints/best", "copy/checkpoints/best"])
def test_load_weights_on_a_volume_takes_the_checkpoint_that_replaces_the_one_it_reads(tmp_path, monkeypatch, path):
    def train():
        model = Counter()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in ddpjob.protect(model, optimizer)(range(2)):
            (-model.count).backward()
            optimizer.step()
            optimizer.zero_grad()

    def commit(step, output):
        folder, store = tmp_path / f"all/checkpoints/step-{step}-a1", Store(tmp_path / output, keep=1)
        contents = {name: [(folder / name).read_bytes()] for name in read_manifest(folder).files}
        store.commit(Stamp(step, 1, step), contents)
        store.commit_named("best", Stamp(step, 1, step), contents)

    on_one_worker(train, DDPJOB_OUTPUT_DIR=tmp_path / "all", DDPJOB_CHECKPOINT_EVERY_STEPS=1)
    commit(1, "out")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")  # it follows links
    before_the_first_call(monkeypatch, trees, "load", lambda: commit(2, path.split("/")[0]))
    assert ddpjob.load_weights(tmp_path / path) == {"count": 2, "_extra_state": 2}


def test_an_export_of_shards_outlasts_their_checkpoint(tmp_path, monkeypatch):
    sharded.train(tmp_path / "out", "fsdp", 2, steps=2)
    expected = ddpjob.load_weights(tmp_path / "out")
    before_the_first_call(monkeypatch, weight_files, "write", lambda: shutil.rmtree(tmp_path / "out"))
    (file,) = exporting.export(str(tmp_path / "out"), tmp_path / "model.safetensors")
    assert_same_bits(ddpjob.load_weights(file), expected)


@pytest.mark.parametrize(("name", "path"), [(None, ""), ("best", "/checkpoints/best")])
def test_a_fetch_from_a_bucket_takes_the_checkpoint_that_replaces_the_one_it_reads(
    s3, tmp_path, monkeypatch, name, path
):
    place = InBucket(s3.new_uri(), tmp_path)
    place.commit(1, name=name)
    before_the_first_call(monkeypatch, checkpoints, "download_checked", lambda: place.commit(2, keep=1, name=name))
    with local_copy(place.uri + path, patience=0) as copy:
        assert (copy / "state.pt").read_text() == "2"


def test_it_does_so_too_between_two_parts_of_a_large_file(s3, tmp_path, monkeypatch):
    place, plain_open = InBucket(s3.new_uri(), tmp_path), Bucket.open
    place.commit(1, name="best", size=PART_BYTES)

    def replaced_after_the_first_part(bucket, key, size):
        opened = plain_open(bucket, key, size)
        if size > PART_BYTES:
            place.commit(2, name="best")
        return opened

    monkeypatch.setattr(Bucket, "open", replaced_after_the_first_part)
    with local_copy(f"{place.uri}/checkpoints/best", patience=0) as copy:
        assert (copy / "state.pt").read_text() == "2"


def test_a_name_that_is_replaced_faster_than_it_is_read_ends_in_an_error_that_says_so(s3, tmp_path, monkeypatch):
    place, download, steps = InBucket(s3.new_uri(), tmp_path), checkpoints.download_checked, itertools.count(2)
    place.commit(1, name="best")

    def too_slow(*arguments):
        place.commit(next(steps), name="best")
        download(*arguments)

    monkeypatch.setattr(checkpoints, "download_checked", too_slow)
    with pytest.raises(ddpjob.Error, match="10 times, each time before it was read"):
        ddpjob.load_weights(f"{place.uri}/checkpoints/best")


def test_a_late_writers_version_is_not_taken_for_the_newest_when_that_is_replaced(s3, tmp_path, monkeypatch):
    place = InBucket(s3.new_uri(), tmp_path)
    newest = place.commit(2, name="best", taken_at=200)
    with monkeypatch.context() as patch:  # it had looked before the newer one was there
        patch.setattr(Checkpoints, "as_far_as", lambda *_: None)
        place.commit(1, name="best", taken_at=100)

    def replace_newest():
        with monkeypatch.context() as patch:  # its writer is killed before it gets to the oldest
            patch.setattr(Checkpoints, "_prune", lambda *_: None)
            place.commit(3, name="best", taken_at=300)
        Bucket(place.uri).delete([f"checkpoints/{newest}/manifest.json"])

    before_the_first_call(monkeypatch, Checkpoints, "manifest_of", replace_newest)
    assert place.named("best").step == 3
