"""A running job replaces its checkpoints while others read them. A reader gets one whole checkpoint, never a mix."""

import pytest
import torch
from torch import nn

import ddpjob
from ddpjob.state import trees
from ddpjob.storage.buckets import checkpoints
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.buckets.reading import local_copy
from ddpjob.storage.manifest import read_manifest
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from support.stores import InBucket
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


@pytest.mark.parametrize("path", [".", "checkpoints/best"])
def test_load_weights_on_a_volume_takes_the_checkpoint_that_replaces_the_one_it_reads(tmp_path, monkeypatch, path):
    def train():
        model = Counter()
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in ddpjob.protect(model, optimizer)(range(2)):
            (-model.count).backward()
            optimizer.step()
            optimizer.zero_grad()

    def commit(step):
        folder, store = tmp_path / f"all/checkpoints/step-{step}-a1", Store(tmp_path / "out", keep=1)
        contents = {name: [(folder / name).read_bytes()] for name in read_manifest(folder).files}
        store.commit(Stamp(step, 1, step), contents)
        store.commit_named("best", Stamp(step, 1, step), contents)

    on_one_worker(train, DDPJOB_OUTPUT_DIR=tmp_path / "all", DDPJOB_CHECKPOINT_EVERY_STEPS=1)
    commit(1)
    before_the_first_call(monkeypatch, trees, "load", lambda: commit(2))
    assert ddpjob.load_weights(tmp_path / "out" / path) == {"count": 2, "_extra_state": 2}


@pytest.mark.parametrize(("name", "path"), [(None, ""), ("best", "/checkpoints/best")])
def test_a_fetch_from_a_bucket_takes_the_checkpoint_that_replaces_the_one_it_reads(
    s3, tmp_path, monkeypatch, name, path
):
    place = InBucket(s3.new_uri(), tmp_path)
    place.commit(1, name=name)
    before_the_first_call(monkeypatch, checkpoints, "download_checked", lambda: place.commit(2, keep=1, name=name))
    with local_copy(place.uri + path, patience=0) as copy:
        assert (copy / "state.pt").read_text() == "2"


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
