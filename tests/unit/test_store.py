"""What only a volume has. tests/local/test_stores.py has the rest."""

import time

import ddpjob
from ddpjob.storage import store
from ddpjob.storage.manifest import verify
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store


def contents(step, size=100):
    return {"state.pt": [str(step).encode()], "model.safetensors": [bytes([step % 256]) * size] * 4}


def commit(store, step, attempt=1):
    return store.commit(Stamp(step, attempt, time.time()), contents(step))[1]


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


def test_a_late_writer_of_a_set_does_not_move_the_new_checkpoint_for_the_damaged_one(tmp_path, monkeypatch):
    target = tmp_path / "step-4-a1"
    target.mkdir()
    (target / "old").touch()

    def lose_the_race(*_):
        monkeypatch.undo()
        assert not store._is_taken(target, 4, "set")
        target.mkdir()
        (target / "new").touch()
        return False

    monkeypatch.setattr(store, "_is_whole", lose_the_race)
    assert store._is_taken(target, 4, "set")
    assert sorted(str(each.relative_to(tmp_path)) for each in tmp_path.glob("*/*")) == [
        "damaged-step-4-a1-set/old",
        "step-4-a1/new",
    ]
