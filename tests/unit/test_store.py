import json
import multiprocessing
import os
import random
import time

import pytest

import ddpjob
from ddpjob.storage.manifest import verify
from ddpjob.storage.store import Stamp, Store

# The number of kills can be raised for a longer run.
KILLS = int(os.environ.get("DDPJOB_TEST_KILLS", 40))


def contents(step, size=100):
    return {"state.pt": [str(step).encode()], "model.safetensors": [bytes([step % 256]) * size] * 4}


def commit(store, step, attempt=1):
    return store.commit(Stamp(step, attempt, time.time()), contents(step))[1]


def names(store):
    return sorted(entry.name for entry in store.folder.iterdir())


def newest_step(store, warn=pytest.fail):
    return store.newest_whole(warn)[1].step


def test_only_the_newest_are_kept_and_a_late_commit_is_harmless(tmp_path):
    store = Store(tmp_path, keep=2)
    for step in (8, 9, 10):
        commit(store, step, attempt=2)
    assert commit(store, 5, attempt=1).name == "step-10-a2"
    assert names(store) == ["step-10-a2", "step-9-a2"]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "model.safetensors", 10),
    "bit-flipped": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "a missing file": lambda folder: (folder / "state.pt").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "half a manifest": lambda folder: os.truncate(folder / "manifest.json", 40),
    "another manifest": lambda folder: (folder / "manifest.json").write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_costs_no_good_one(tmp_path, damage):
    commit(Store(tmp_path, keep=2), 1)
    damage(commit(Store(tmp_path, keep=2), 5))
    store, warnings = Store(tmp_path, keep=1), []
    assert newest_step(store, warnings.append) == 1
    assert len(warnings) == 1
    assert "step-5-a1" in warnings[0]
    commit(store, 3)
    assert newest_step(store, warnings.append) == 3
    commit(store, 5)
    assert newest_step(store) == 5


def test_no_flipped_bit_in_a_manifest_passes_as_another_checkpoint(tmp_path):
    store = Store(tmp_path, keep=2)
    commit(store, 1)
    manifest = commit(store, 2) / "manifest.json"
    good, files = manifest.read_bytes(), verify(manifest.parent).files
    for position in range(len(good)):
        manifest.write_bytes(good[:position] + bytes([good[position] ^ 1 << position % 8]) + good[position + 1 :])
        try:
            folder, found = store.newest_whole(lambda warning: None)
        except ddpjob.Error as error:
            assert "has format" in str(error)
        else:
            assert folder.name == "step-1-a1" or (found.step, found.files) == (2, files)


def test_a_run_never_starts_over_because_all_checkpoints_are_damaged(tmp_path):
    store = Store(tmp_path)
    assert store.newest_whole(pytest.fail) is None
    flip_a_bit(commit(store, 1) / "state.pt")
    with pytest.raises(ddpjob.Error, match=r"every checkpoint .* is damaged .*state.pt does not match its checksum"):
        store.newest_whole(lambda warning: None)


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    store = Store(tmp_path, keep=2)
    commit(store, 1)
    manifest = commit(store, 2) / "manifest.json"
    manifest.write_text(json.dumps({"format": 4}))
    with pytest.raises(ddpjob.Error, match="has format 4, and this ddpjob reads formats up to 3"):
        newest_step(store)
    assert names(store) == ["step-1-a1", "step-2-a1"]


def test_a_named_checkpoint_is_replaced_only_by_a_later_one_and_is_outside_keep(tmp_path):
    store = Store(tmp_path, keep=1)
    for step, taken_at in ((1, 100.0), (3, 300.0), (2, 200.0)):
        store.commit_named("best", Stamp(step, 1, taken_at), contents(step))
        commit(store, step + 10)
    assert verify(store.folder / "best").step == 3
    assert len(list((store.folder / "named/best").iterdir())) == 1


def save_for_ever(folder, first_step, started):
    store = Store(folder, keep=1)
    for step in range(first_step, first_step + 10**6):
        store.commit(Stamp(step, 1, time.time()), contents(step, 50_000))
        store.commit_named("best", Stamp(step, 1, time.time()), contents(step, 50_000))
        started.send(True) if step == first_step else None


def test_under_kills_at_random_moments_the_volume_always_holds_a_whole_checkpoint(tmp_path):
    chance, store, last, torn = random.Random(0), Store(tmp_path), 0, 0
    for _ in range(KILLS):
        heard, started = multiprocessing.Pipe()
        saver = multiprocessing.get_context("fork").Process(target=save_for_ever, args=(tmp_path, last + 1, started))
        saver.start()
        heard.recv()
        time.sleep(chance.uniform(0, 0.02))
        saver.kill()
        saver.join()
        folder, manifest = store.newest_whole(pytest.fail)
        assert manifest.step > last
        assert (folder / "state.pt").read_text() == str(manifest.step)
        assert verify(store.folder / "best").step >= manifest.step - 1
        last, torn = manifest.step, torn + any(store.folder.rglob(".tmp-*"))
    assert torn, "no kill hit a commit"
    commit(store, last + 2)
    assert names(store) == ["best", "named", f"step-{last + 2}-a1"]
