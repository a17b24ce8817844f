"""Commits to a volume to which every rank adds its own share."""

import errno

import pytest

from ddpjob.storage.manifest import shard_file, state_file
from ddpjob.storage.stamps import Share, Stamp
from ddpjob.storage.store import Store
from ddpjob.storage.volume import Volume


def stamp(step, rank):
    return Stamp(step, 1, float(step), Share(f"set_{step}", rank, 2))


def files(rank, is_refused=False):
    def last_file():
        if is_refused:
            raise OSError(errno.ENOSPC, "No space left on device")
        yield b"state"

    return {shard_file(rank): [b"shard"], state_file(rank): last_file()}


@pytest.fixture
def volume(tmp_path):
    return Volume(Store(tmp_path, keep=1), lambda _: None)


def folders(volume):
    return sorted(each.name for each in volume.store.folder.iterdir())


def test_another_ranks_success_does_not_hide_a_refusal(volume):
    volume.write(stamp(5, 0), files(0, is_refused=True))
    volume.write(stamp(5, 1), files(1))
    assert (volume.is_behind, volume.last) == (True, None)
    assert "No space left" in volume.problem
    volume.write(stamp(5, 0), files(0))
    assert (volume.is_behind, volume.problem, volume.last.step) == (False, None, 5)


def test_sets_that_one_node_cannot_finish_do_not_pile_up(volume):
    for step in range(1, 7):
        volume.write(stamp(step, 0), files(0))
    assert folders(volume) == [".tmp-5-set_5", ".tmp-6-set_6"]
    volume.write(stamp(6, 1), files(1, is_refused=True))
    assert folders(volume) == [".tmp-6-set_6"]


def test_a_second_write_of_a_share_cannot_spoil_it(volume):
    volume.write(stamp(2, 1), files(1))
    volume.write(stamp(2, 1), files(1, is_refused=True))
    volume.write(stamp(2, 0), files(0))
    assert volume.store.newest_whole(pytest.fail)[1].step == 2


def test_a_set_that_has_lost_a_file_does_not_push_out_the_last_checkpoint(volume):
    for step, rank in ((1, 0), (1, 1), (2, 1)):
        volume.write(stamp(step, rank), files(rank))
    (volume.store.folder / ".tmp-2-set_2" / shard_file(1)).unlink()
    volume.write(stamp(2, 0), files(0))
    assert volume.store.newest_whole(pytest.fail)[1].step == 1
