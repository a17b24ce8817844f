"""Frozen weights are stored once, and a run that changes them all the same still ends as plain PyTorch does."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import ddpjob
from ddpjob.session.cadence import Cadence
from ddpjob.session.keeper import OwnKeeper
from ddpjob.session.session import Session
from ddpjob.snapshots.slots import Slot, newest
from ddpjob.state import checksums, frozen, layout
from ddpjob.storage import manifest
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from support.guarded import log_of
from support.local import write_script
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_one_worker, on_workers

STEPS, EVERY_STEPS = 10, 4


class Adapted(nn.Module):
    """A frozen base with tied weights, and a small adapter."""

    def __init__(self, words=4096):
        super().__init__()
        self.embed, self.base, self.head = nn.Embedding(words, 160), nn.Linear(160, 160), nn.Linear(160, words, False)
        self.head.weight = self.embed.weight
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(160, 2, bias=False), nn.Linear(2, 160, bias=False)

    def forward(self, words):
        hidden = self.embed(words)
        return self.head(self.base(hidden) + self.up(self.down(hidden))).square().mean()


def train(folder, edit=None, die_at=None, seed=0, dtype=torch.float32, words=4096, every_steps=EVERY_STEPS):
    """Without a folder it is plain PyTorch. `seed` is that of the fresh weights alone."""
    if is_distributed := int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(seed)
    bare = Adapted(words).to(dtype)
    torch.manual_seed(100 + int(os.environ["RANK"]))
    model = nn.parallel.DistributedDataParallel(bare) if is_distributed else bare
    optimizer = torch.optim.Adam(bare.parameters(), lr=0.01)
    os.environ["DDPJOB_CHECKPOINT_EVERY_STEPS"] = str(every_steps)
    guard = ddpjob.protect(model, optimizer, output_dir=folder) if folder else iter
    for step in guard(range(STEPS)):
        if step == die_at:
            settle_and_die(step)
        model(torch.randint(8, (4,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if edit is not None:
            edit(bare, step, guard)
    return bare.state_dict()


def settle_and_die(step):
    keeper = Session.active._keeper
    if not Session.active.group.is_main:
        dist.barrier()  # until rank 0 has died
    saved = step if keeper.outlives_worker else step - step % EVERY_STEPS
    wait_for(lambda: (slot := newest(keeper.slots)) and slot.label.stamp.step >= saved, "the snapshot", seconds=20)
    keeper.wait_for_commits()
    die()


def run(folder, workers=1, **options):
    return on_workers(workers, functools.partial(train, folder, **options))[0]


def interrupt(folder, step, **options):
    with pytest.raises(Killed):
        run(folder, die_at=step, **options)


@pytest.fixture
def slots(monkeypatch):
    """They outlive the workers as an agent's do, and every step has a snapshot."""
    slots, start = [Slot.create(), Slot.create()], OwnKeeper.__init__

    def start_with_slots(keeper, volume):
        start(keeper, volume)
        keeper.slots[:] = slots

    monkeypatch.setattr(OwnKeeper, "__init__", start_with_slots)
    monkeypatch.setattr(OwnKeeper, "outlives_worker", True)
    monkeypatch.setattr(Cadence, "note_snapshot", lambda *_: None)
    monkeypatch.setattr(OwnKeeper, "start_commit", lambda keeper: (keeper._committer.wake(), keeper.wait_for_commits()))
    yield slots
    for slot in slots:
        os.close(slot.file)


def frozen_files(folder):
    return sorted(folder.glob("checkpoints/_frozen/*.safetensors"))


def last_checkpoint(folder):
    return folder / f"checkpoints/step-{STEPS}-a1"


def format_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["format"]


def stored_keys(checkpoint):
    return set(safetensors.torch.load_file(checkpoint / "model.safetensors"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def save_best(model, step, guard):
    if step == STEPS - 1:
        guard.save("best")


def test_snapshots_and_checkpoints_hold_only_the_adapter_and_load_whole(tmp_path, slots):
    weights = run(tmp_path, edit=save_best)
    assert_same_bits(weights, run(None))
    (file,) = frozen_files(tmp_path)
    assert set(safetensors.torch.load_file(file)) == {"embed.weight", "base.weight", "base.bias"}
    assert stored_keys(last_checkpoint(tmp_path)) == {"down.weight", "up.weight"}
    assert sum(each.stat().st_size for each in last_checkpoint(tmp_path).iterdir()) < 100_000
    assert all(sum(size for _, size in slot.label.files.values()) < 100_000 for slot in slots)
    shutil.copytree(tmp_path / "checkpoints", tmp_path / "named/checkpoints")  # it follows links
    for path in (".", "checkpoints/best", "named", "named/checkpoints/best"):
        assert_same_bits(ddpjob.load_weights(tmp_path / path), weights)

    def start_from_best():
        model = Adapted()
        ddpjob.protect(model, torch.optim.SGD(model.parameters()), output_dir=tmp_path / "next")
        return model.state_dict()

    for slot in slots:  # as an agent does for another output folder
        slot.clear()
    assert_same_bits(on_one_worker(start_from_best, DDPJOB_INIT_FROM=tmp_path / "checkpoints/best"), weights)


def test_a_small_frozen_part_and_that_of_a_run_stay_in_a_checkpoint_of_format_2(tmp_path):
    def under_init():
        job = ddpjob.init(output_dir=tmp_path / "init")
        job.prepare(Adapted())
        job.save("best")

    run(tmp_path / "small", words=64)
    on_one_worker(under_init)
    for checkpoint in (last_checkpoint(tmp_path / "small"), tmp_path / "init/checkpoints/best"):
        assert (format_of(checkpoint), stored_keys(checkpoint)) == (2, set(Adapted(8).state_dict()))
    assert not list(tmp_path.rglob("_frozen"))


def average(model, step, guard):
    model.base.weight.data.mul_(0.99).add_(model.up.weight.data[:, :1], alpha=0.01)


def thaw(model, step, guard):
    if step in (4, 7):
        model.base.requires_grad_(step == 4)


def freeze(model, step, guard):
    if step == 4:
        model.down.requires_grad_(False)


def merge_and_unmerge(model, step, guard):
    if step == 4:
        delta = (model.up.weight @ model.down.weight).detach()
        model.base.weight.data += delta
        model.base.weight.data -= delta


def edit_a_row(model, step, guard):
    if step == 4:
        model.embed.weight.data[5] += 1


def edit_a_value(model, step, guard):
    if step == 4:
        with torch.no_grad():
            model.base.weight[3, 4] += 1


def replace(model, step, guard):
    if step == 4:
        model.base.weight.data = model.base.weight.data.clone().index_put_((torch.tensor(3),) * 2, torch.tensor(1.0))


@pytest.mark.parametrize("edit", [average, thaw, freeze, merge_and_unmerge, edit_a_row, edit_a_value, replace])
def test_a_snapshot_has_the_changes_to_frozen_weights(tmp_path, slots, edit):
    interrupt(tmp_path, 6, edit=edit)
    plain = run(None, edit=edit)
    assert_same_bits(run(tmp_path, edit=edit), plain)
    assert_same_bits(ddpjob.load_weights(tmp_path), plain)
    assert "resuming at step 6 from the snapshot" in log_of(tmp_path)
    assert "may differ" not in log_of(tmp_path)
    assert len(frozen_files(tmp_path)) == 1


def hidden_edits(*steps):
    """No version counter and no sample sees them."""

    def edit(model, step, guard):
        if step in steps:
            (model.base if step == steps[0] else model.embed).weight.data[0, 1] += 1

    return edit


def test_a_commit_finds_what_a_sample_misses_and_later_snapshots_read_everything(tmp_path, slots):
    edit = hidden_edits(2, 4)
    interrupt(tmp_path, 6, edit=edit)
    assert_same_bits(run(tmp_path, edit=edit), run(None, edit=edit))
    assert "may differ" not in log_of(tmp_path)


def test_a_hidden_edit_after_a_resume_from_a_sampled_snapshot_is_admitted(tmp_path, slots):
    interrupt(tmp_path, 6, edit=hidden_edits(4, 6))
    run(tmp_path, edit=hidden_edits(4, 6))
    assert "may differ from an undisturbed run's: the script edits single values" in log_of(tmp_path)


def test_a_hidden_edit_that_another_node_has_found_is_admitted(tmp_path, slots):
    interrupt(tmp_path, 6)
    frozen_files(tmp_path)[0].with_suffix(".edited").touch()
    run(tmp_path)
    assert "may differ from an undisturbed run's: the script edits single values" in log_of(tmp_path)


def test_a_snapshot_reads_only_samples(tmp_path, slots, monkeypatch):
    reads = []
    monkeypatch.setattr(frozen, "checksum", lambda tensor: reads.append(1) or checksums.checksum(tensor))

    def count():
        counts = []
        train(tmp_path, edit=lambda *_: counts.append(len(reads)), every_steps=0)
        return counts

    assert len(set(on_one_worker(count)[1:])) == 1


@pytest.mark.parametrize("shape", [(300, 70), (70, 300), (9000, 4), (150, 150)])
def test_a_sample_meets_every_row_and_column(shape):
    for tensor in (torch.arange(shape[0] * shape[1]).view(shape), torch.arange(shape[0] * shape[1]).view(shape).T):
        sample = checksums.sample(tensor)
        assert (len((sample // shape[1]).unique()), len((sample % shape[1]).unique())) == shape


@pytest.mark.parametrize("dtype", layout.DTYPE_NAMES)
def test_a_checksum_sees_each_byte_wherever_the_tensor_lies(dtype):
    data = torch.zeros(8 * dtype.itemsize, dtype=torch.uint8)
    tensor = data.view(dtype)[1:]
    found = {checksums.checksum(tensor), checksums.checksum(tensor.clone())}
    for index in range(dtype.itemsize, len(data)):
        data[index] = 1
        found.add(checksums.checksum(tensor))
    assert len(found) == 1 + tensor.nbytes


@pytest.mark.parametrize("source", ["checkpoint", "snapshot"])
def test_two_workers_get_the_stored_frozen_weights_where_their_fresh_ones_differ(tmp_path, request, source):
    if source == "snapshot":
        request.getfixturevalue("slots")
    options = {"dtype": torch.bfloat16}
    interrupt(tmp_path, 4, workers=2, **options)
    plain = run(None, workers=2, **options)
    for weights in on_workers(2, functools.partial(train, tmp_path, seed=1, **options)):
        assert_same_bits(weights, plain)
    assert f"resuming at step 4 from the {source}" in log_of(tmp_path)
    assert len(frozen_files(tmp_path)) == 1


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit])
def test_nothing_resumes_or_loads_without_its_frozen_file(tmp_path, slots, damage):
    interrupt(tmp_path, 6)
    (file,) = frozen_files(tmp_path)
    damage(file)
    with pytest.raises(ddpjob.Error, match=f"every checkpoint .* is damaged .*{file.name}"):
        run(tmp_path)
    with pytest.raises(ddpjob.Error, match=file.name):
        ddpjob.load_weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-4-a1")
    with pytest.raises(ddpjob.Error, match=f"snapshot of step 6 is damaged.*{file.name}"):
        run(tmp_path)


def test_a_checkpoint_copied_alone_names_its_missing_file_and_an_older_reader_refuses_it(tmp_path, monkeypatch):
    weights = run(tmp_path / "out")
    copy, (file,) = (
        shutil.copytree(last_checkpoint(tmp_path / "out"), tmp_path / "copy"),
        frozen_files(tmp_path / "out"),
    )
    with pytest.raises(ddpjob.Error, match=f"frozen weights, {tmp_path / '_frozen' / file.name}, cannot be read"):
        ddpjob.load_weights(copy)
    shutil.copytree(file.parent, tmp_path / "_frozen")
    assert_same_bits(ddpjob.load_weights(copy), weights)
    monkeypatch.setattr(manifest, "FORMAT", 2)
    with pytest.raises(ddpjob.Error, match="has format 3"):
        ddpjob.load_weights(copy)


def test_a_file_that_is_lost_while_the_job_runs_is_written_again(tmp_path):
    def lose(model, step, guard):
        if step == 8:
            Session.active._keeper.wait_for_commits()
            frozen_files(tmp_path)[0].unlink()

    weights = run(tmp_path, edit=lose)
    assert_same_bits(ddpjob.load_weights(last_checkpoint(tmp_path)), weights)


def test_training_goes_on_where_the_volume_refuses_the_file(tmp_path, slots):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/_frozen").touch()
    interrupt(tmp_path, 6)
    assert "the frozen weights could not be written" in log_of(tmp_path)
    assert format_of(tmp_path / "checkpoints/step-4-a1") == 2
    (tmp_path / "checkpoints/_frozen").unlink()
    assert_same_bits(run(tmp_path, seed=1), run(None))
    assert format_of(last_checkpoint(tmp_path)) == 3


def test_only_files_that_nothing_has_used_for_an_hour_are_removed(tmp_path):
    store = Store(tmp_path, keep=1)
    pruned, named, renewed, kept = files = [store.frozen.put(lambda n=n: [bytes([n])]) for n in range(4)]

    def needing(file):
        return {"state.pt": [b""], "frozen.json": [manifest.frozen_list([file])]}

    store.commit(Stamp(1, 1, 1.0), needing(pruned))
    store.commit_named("best", Stamp(1, 1, 1.0), needing(named))
    for file in files:
        store.frozen.note_edit(file)
    for path in store.frozen.path.iterdir():
        os.utime(path, (0, 0))
    store.frozen.renew(renewed)
    store.commit(Stamp(2, 1, 2.0), needing(kept))
    assert sorted(path.stem for path in store.frozen.path.iterdir()) == sorted(2 * [each.sha256 for each in files[1:]])
    with pytest.raises(OSError, match="is missing"):
        store.commit(Stamp(3, 1, 3.0), needing(pruned))
    assert store.newest_whole(pytest.fail)[1].step == 2


def stored_script(folder, die_at=None):
    """What wrote tests/stored/format-3, up to step 4 and with no least size for a frozen part."""
    return run(folder, words=8, die_at=die_at, dtype=torch.bfloat16, seed=int(die_at is None and folder is not None))


def test_a_checkpoint_of_format_3_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-3", tmp_path / "old")
    # Another processor may round differently than the one that wrote it.
    torch.testing.assert_close(stored_script(tmp_path / "old"), stored_script(None), atol=0.02, rtol=0.02)
    assert "resuming at step 4" in log_of(tmp_path / "old")


def test_an_agent_commits_and_hands_back_a_snapshot_with_frozen_weights(start, tmp_path):
    script = """
        import os, torch, ddpjob
        attempt = int(os.environ["DDPJOB_ATTEMPT"])
        model = torch.nn.Sequential(torch.nn.Linear(600, 600).requires_grad_(False), torch.nn.Linear(600, 1))
        torch.nn.init.constant_(model[0].weight, attempt)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        guard = ddpjob.protect(model, optimizer)
        for step in guard(range(6)):
            if (step, attempt) == (3, 1):
                os._exit(1)
            model(torch.ones(600)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    job = start(script=write_script(tmp_path, script), nodes=1, workersPerNode=1)
    assert job.succeeds()["protection"] == "Exact"
    assert "from the snapshot" in job.printed
    assert {format_of(each) for each in job.output.glob("checkpoints/step-*")} == {3}
    assert ddpjob.load_weights(job.output)["0.weight"].eq(1).all()
