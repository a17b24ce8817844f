"""A read that fails says nothing about the bytes, so it never makes a checkpoint count as damaged."""

import errno
import os
import time
from pathlib import Path

import pytest
import torch

import ddpjob
from ddpjob.storage.manifest import FROZEN_LIST, frozen_list
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from ddpjob.storage.volume import Volume
from support.stores import contents
from support.workers import on_one_worker

ALWAYS = 10**6


@pytest.fixture
def fail_reads(monkeypatch):
    """Of the files that match a pattern, so many times. The pauses between tries are left out."""
    real_open, real_sleep, faults = Path.open, time.sleep, {}

    def faulty_open(path, mode="r", *arguments, **options):
        for pattern, codes in faults.items():
            if "r" in mode and path.match(pattern) and (code := next(codes, None)):
                raise OSError(code, os.strerror(code))
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", faulty_open)
    monkeypatch.setattr(time, "sleep", lambda seconds: real_sleep(min(seconds, 0.01)))
    return lambda pattern, times, code=errno.EIO: faults.update({pattern: (code for _ in range(times))})


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path, keep=2)
    frozen = frozen_list([store.frozen.put(lambda: [b"frozen weights"])])
    store.commit(Stamp(1, 1, 1.0), contents(1))
    store.commit(Stamp(2, 1, 2.0), {**contents(2), FROZEN_LIST: [frozen]})
    return store


FILES = ["step-2-a1/manifest.json", "step-2-a1/state.pt", "step-2-a1/frozen.json", "_frozen/*.safetensors"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("file", FILES)
def test_a_read_error_that_passes_costs_nothing(store, fail_reads, file, code):
    fail_reads(file, 2, code)
    assert store.newest_whole(pytest.fail)[1].step == 2


@pytest.mark.parametrize("file", FILES)
def test_a_read_error_that_stays_is_the_failure(store, fail_reads, file):
    fail_reads(file, ALWAYS)
    with pytest.raises(ddpjob.Error, match="cannot be read: Input/output error"):
        store.newest_whole(pytest.fail)


def test_a_commit_does_not_set_aside_what_it_cannot_read(store, fail_reads):
    fail_reads("step-2-a1/state.pt", ALWAYS)
    volume = Volume(store, lambda _: None)
    volume.write(Stamp(2, 1, 2.0), contents(2))
    assert sorted(each.name for each in store.folder.iterdir()) == ["_frozen", "step-1-a1", "step-2-a1"]
    assert "Input/output error" in volume.problem


@pytest.mark.parametrize("file", ["best/manifest.json", "best/step-9-*/manifest.json"])
def test_a_late_commit_does_not_remove_a_named_checkpoint_that_it_cannot_read(store, fail_reads, file):
    store.commit_named("best", Stamp(9, 2, 9.0), contents(9))
    if "step" in file:  # another writer has not moved the link yet
        store.named("best").unlink()
    fail_reads(file, ALWAYS)
    Volume(store, lambda _: None).write(Stamp(5, 1, 5.0), contents(5), "best")
    assert any(store.folder.glob("named/best/step-9-*"))
    assert "step" in file or store.named("best").readlink().name.startswith("step-9-")


def test_a_resume_and_load_weights_read_again_and_then_fail_with_the_cause(tmp_path, fail_reads):
    def train(steps):
        run = ddpjob.init(output_dir=tmp_path)
        model = torch.nn.Linear(1, 1)
        loader = torch.utils.data.DataLoader(torch.ones(8, 1))
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
        done = 0
        for x in run.steps(loader, steps):
            run.backward(model(x).sum())
            optimizer.step()
            done += 1
        return done, run.unwrap(model).bias.item()

    on_one_worker(lambda: train(2))
    bias = on_one_worker(lambda: train(4))[1]
    fail_reads("step-4-a1/model.safetensors", 2)
    assert on_one_worker(lambda: train(4)) == (0, bias)
    assert ddpjob.load_weights(tmp_path)["bias"].item() == bias
    fail_reads("step-4-a1/model.safetensors", ALWAYS)
    for read in (lambda: on_one_worker(lambda: train(4)), lambda: ddpjob.load_weights(tmp_path)):
        with pytest.raises(ddpjob.Error, match="cannot be read: Input/output error"):
            read()
