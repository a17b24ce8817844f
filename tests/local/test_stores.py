"""One suite for a volume and a bucket. With DDPJOB_TEST_URI it runs on that store too, with the keys that are set."""

import json
import multiprocessing
import os
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ddpjob
from ddpjob.storage import setting_aside, store
from ddpjob.storage.buckets import unfinished_uploads
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import PART_BYTES, Bucket
from support.stores import InBucket, OnVolume, save
from support.waiting import wait_for

# The number of kills can be raised for a longer run.
KILLS = int(os.environ.get("DDPJOB_TEST_KILLS", 20))
# obstore's threads do not survive a fork, so writers start from a process that has never used it.
PROCESSES = multiprocessing.get_context("forkserver")


@pytest.fixture(params=["volume", "s3", *["given"] * ("DDPJOB_TEST_URI" in os.environ)])
def place(request, tmp_path):
    if request.param == "volume":
        return OnVolume(tmp_path)
    if request.param == "s3":
        return InBucket(request.getfixturevalue("s3").new_uri(), tmp_path)
    return InBucket(f"{os.environ['DDPJOB_TEST_URI']}/{uuid.uuid4().hex[:8]}", tmp_path)


def steps_in(place):
    return sorted(int(folder.split("-")[1]) for folder in place.folders() if folder.startswith("step-"))


def test_only_the_newest_are_kept_and_a_late_commit_is_harmless(place):
    for step in (8, 9, 10):
        place.commit(step, attempt=2)
    assert place.commit(5, attempt=1).startswith("step-10-a2")
    assert steps_in(place) == [9, 10]


def test_a_file_of_several_parts_comes_back_whole(place):
    place.commit(7, size=PART_BYTES * 5 // 8 + 1)
    folder, _ = place.newest()
    assert (folder / "model.safetensors").read_bytes() == bytes([7]) * 4 * (PART_BYTES * 5 // 8 + 1)


def flip_a_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


DAMAGE = {
    "truncated": ("model.safetensors", lambda data: data[:10]),
    "emptied": ("model.safetensors", lambda data: b""),
    "bit-flipped": ("model.safetensors", flip_a_bit),
    "a missing file": ("state.pt", lambda data: None),
    "half a manifest": ("manifest.json", lambda data: data[:40]),
    "another manifest": ("manifest.json", lambda data: b"[]"),
    "a file outside it": ("manifest.json", lambda data: data.replace(b"model.safetensors", b"../model")),
}


@pytest.mark.parametrize(("file", "edit"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_costs_no_good_one(place, file, edit):
    place.commit(1)
    place.change(f"{place.commit(5)}/{file}", edit)
    warnings = []
    assert place.newest(warnings.append)[1].step == 1
    assert len(warnings) == 1
    assert "step-5-a1" in warnings[0]
    place.commit(3, keep=1)
    assert place.newest(warnings.append)[1].step == 3
    place.commit(5, keep=1)
    assert place.newest(warnings.append)[1].step == 5


def test_a_checkpoint_without_its_manifest_is_passed_over(place):
    place.commit(1)
    place.change(f"{place.commit(5)}/manifest.json", lambda data: None)
    assert place.newest(lambda warning: None)[1].step == 1


def test_a_run_never_starts_over_because_all_checkpoints_are_damaged(place):
    assert place.newest() is None
    place.change(f"{place.commit(1)}/state.pt", flip_a_bit)
    for _ in range(2):
        with pytest.raises(ddpjob.Error, match=r"every checkpoint .* damaged .*state.pt does not match its checksum"):
            place.newest(lambda warning: None)


def test_a_newer_format_is_refused_and_left_untouched(place):
    place.commit(1)
    place.change(f"{place.commit(2)}/manifest.json", lambda data: json.dumps({"format": 5}).encode())
    with pytest.raises(ddpjob.Error, match="has format 5, and this ddpjob reads formats up to 4"):
        place.newest()
    assert steps_in(place) == [1, 2]


def test_a_named_checkpoint_is_replaced_only_by_a_later_one_and_is_outside_keep(place):
    for step, taken_at in ((4, 100.0), (3, 300.0), (5, 200.0)):
        place.commit(step, name="best", taken_at=taken_at)
        place.commit(step + 10, keep=1)
    assert place.named("best").step == 3
    assert sum(folder.startswith("named/best/") for folder in place.folders()) == 1


@pytest.fixture
def writer():
    """Starts `save` in a process of its own."""
    started_by_us = []
    PROCESSES.set_forkserver_preload(["support.stores"])

    def start(place, steps, attempt=1, **options):
        started = PROCESSES.Event()
        process = PROCESSES.Process(
            target=save, args=(place, dict(os.environ), steps, attempt, started), kwargs=options
        )
        process.start()
        started_by_us.append(process)
        return process, started

    yield start
    for process in started_by_us:
        process.kill()
        process.join()


@pytest.mark.soak("s3")
def test_under_kills_at_random_moments_there_is_always_a_whole_checkpoint(place, writer):
    chance, last, torn = random.Random(0), 0, 0
    for _ in range(KILLS):
        saver, started = writer(place, range(last + 1, last + 10**6))
        assert started.wait(60)
        time.sleep(chance.uniform(0, 0.05))
        saver.kill()
        saver.join()
        folder, manifest = place.newest()
        assert manifest.step > last
        assert (folder / "state.pt").read_text() == str(manifest.step)
        assert place.named("best").step >= manifest.step - 1
        last, torn = manifest.step, torn + place.is_torn()
    assert torn, "no kill hit a commit"
    place.commit(last + 2, keep=1)
    place.commit(last + 2, name="best")
    assert (steps_in(place), len(place.folders()), place.is_torn()) == ([last + 2], 2, False)


@pytest.mark.parametrize("attempts", [(1, 1), (1, 2)])
def test_two_writers_never_leave_a_reader_without_a_whole_checkpoint(place, writer, attempts):
    place.commit(1, keep=1)
    writers, last = [writer(place, range(2, 26), attempt) for attempt in attempts], 1
    while any(each.is_alive() for each, _ in writers):
        step = place.newest()[1].step
        assert step >= last
        last = step
    assert [each.exitcode for each, _ in writers] == [0, 0]
    assert (place.newest()[1].step, place.named("best").step) == (25, 25)


def test_two_attempts_that_commit_one_step_at_once_do_not_remove_each_other(tmp_path, monkeypatch):
    place, both = OnVolume(tmp_path), threading.Barrier(2, timeout=60)

    def in_step(action):
        def run(*arguments):
            both.wait()
            action(*arguments)
            both.wait()

        return run

    monkeypatch.setattr(store, "_write", in_step(store._write))
    monkeypatch.setattr(store, "_sweep", in_step(store._sweep))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda attempt: place.commit(2, attempt=attempt, keep=1), (1, 2)))
    assert place.folders() == ["step-2-a2"]


def test_a_name_leads_to_the_newer_version_if_the_older_ones_writer_links_last(tmp_path, monkeypatch):
    place, replace = OnVolume(tmp_path), Path.replace

    def overtaken(fresh, link):
        monkeypatch.undo()
        place.commit(3, attempt=2, name="best")
        return replace(fresh, link)

    monkeypatch.setattr(Path, "replace", overtaken)
    place.commit(2, name="best")
    assert place.named("best").step == 3


@pytest.mark.parametrize("late", [{"step": 5}, {"step": 3, "attempt": 2}], ids=["a higher step", "a higher attempt"])
def test_a_late_writer_of_a_name_and_the_newer_one_that_it_overtakes_do_not_delete_each_other(
    s3, tmp_path, monkeypatch, late
):
    place, put, slow_deletions = InBucket(s3.new_uri(), tmp_path), Bucket.put, []

    def overtaken(bucket, key, *arguments):
        if key.endswith("manifest.json"):
            with monkeypatch.context() as patch:
                patch.setattr(Bucket, "put", put)
                patch.setattr(Bucket, "delete", lambda bucket, keys: slow_deletions.append((bucket, list(keys))))
                place.commit(**late, name="best", taken_at=100)
        put(bucket, key, *arguments)

    monkeypatch.setattr(Bucket, "put", overtaken)
    newer = place.commit(3, name="best", taken_at=200)
    for bucket, keys in slow_deletions:
        bucket.delete(keys)
    assert (place.named("best").time, place.folders()) == (200, [newer])


def test_a_slow_writer_whose_checkpoint_was_set_aside_leaves_the_one_that_a_job_went_back_to(
    place, tmp_path, monkeypatch
):
    place.commit(8)
    settle, write = Checkpoints.settle, store._write

    def overtaken_in_bucket(*arguments):
        setting_aside.in_bucket(Bucket(place.uri), tmp_path / "checkpoints", 8)
        return settle(*arguments)

    def overtaken_on_volume(*arguments):
        write(*arguments)
        setting_aside.on_volume(tmp_path / "checkpoints", 8)

    if isinstance(place, InBucket):
        monkeypatch.setattr(Checkpoints, "settle", overtaken_in_bucket)
    else:
        monkeypatch.setattr(store, "_write", overtaken_on_volume)
    place.commit(10, keep=1)
    assert place.newest()[1].step == 8


def test_a_retrys_first_attempt_replaces_a_later_attempts_damaged_checkpoint(tmp_path):
    place = OnVolume(tmp_path)
    place.change(f"{place.commit(5, attempt=3)}/state.pt", lambda data: b"x")
    place.commit(5, attempt=1)
    place.commit(6, attempt=1)
    assert place.folders() == ["step-5-a1", "step-6-a1"]


def test_a_name_is_never_linked_to_a_damaged_version_that_a_killed_writer_has_left(tmp_path):
    place = OnVolume(tmp_path)
    place.commit(3, name="best", taken_at=100)
    place.change("best/state.pt", lambda data: b"x")
    (tmp_path / "checkpoints/best").unlink()
    place.commit(2, name="best", taken_at=90)
    assert place.named("best").step == 2


def test_the_parts_of_a_killed_upload_are_removed(s3, tmp_path, writer):
    place, other = InBucket(s3.new_uri(), tmp_path), InBucket(s3.new_uri(), tmp_path)
    for each in (place, other):
        while not s3.unfinished_uploads(each.uri):
            saver, _ = writer(each, range(1, 10**6), size=PART_BYTES)
            wait_for(lambda uri=each.uri: s3.unfinished_uploads(uri), "an upload")
            saver.kill()
            saver.join()
    unfinished_uploads.abort(Bucket(place.uri))
    assert s3.unfinished_uploads(place.uri) == []
    assert s3.unfinished_uploads(other.uri)
