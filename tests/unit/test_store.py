"""What only a volume has. tests/local/test_stores.py has the rest."""

import time

import ddpjob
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
