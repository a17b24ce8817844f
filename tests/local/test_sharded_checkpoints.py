"""What a sharded checkpoint holds, and what opens it."""

import copy
import json
import shutil
import subprocess
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import ddpjob
from ddpjob import exporting
from ddpjob.frontends.rewind import gradients
from ddpjob.linux import cgroup
from ddpjob.session.shards import saver
from ddpjob.storage import ranges
from support.guarded import log_of, stored_files
from support.local import COMMAND, ROOT
from support.sharded import assert_close, build, in_one_process, loss_at, set_up, take_step, train, whole_state
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

EVERY_STEP = {"DDPJOB_CHECKPOINT_EVERY_STEPS": 1}


def shard_bytes(folder):
    files = sorted(folder.glob("checkpoints/step-*/shard-*"))
    return [sum(each.nbytes for each in safetensors.torch.load_file(file).values() if each.ndim) for file in files]


def export(*arguments):
    return subprocess.run([*COMMAND, "export", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("layout", ["hsdp", "tp", "zero"])
def test_replicas_are_stored_once_and_the_ranks_share_that_work(tmp_path, layout):
    weights, _ = train(tmp_path, layout, 4, steps=2, width=400)
    with_adam = sum(3 * each.nbytes for each in weights.values())
    assert sum(shard_bytes(tmp_path)) == with_adam
    assert max(shard_bytes(tmp_path)) < (0.7 if layout == "zero" else 0.4) * with_adam
    assert_same_bits(ddpjob.load_weights(tmp_path), weights)
    assert json.loads(next(tmp_path.glob("checkpoints/*/manifest.json")).read_text())["format"] == 4


def test_every_layout_opens_the_checkpoint_of_the_one_before(tmp_path):
    layouts = [("ddp", 2), ("fsdp", 3), ("2d", 4), ("hsdp", 4), ("tp", 2), ("zero", 3), ("zero", 2), ("fsdp", 1)]
    for index, (layout, workers) in enumerate([*layouts, ("ddp", 3), ("zero", 2), ("ddp", 2)]):
        weights, made = train(tmp_path, layout, workers, steps=2 * index + 2)
        assert made == [2 * index, 2 * index + 1]
        assert_close(weights, in_one_process(2 * index + 2))
    assert "step 6 was saved with the state divided among the ranks in another way" in log_of(tmp_path)


def test_the_stored_checkpoint_of_format_4_resumes(tmp_path):
    """`train` wrote it with HSDP on 4 workers, up to step 3."""
    shutil.copytree(ROOT / "tests/stored/format-4", tmp_path / "old")
    assert_close(ddpjob.load_weights(tmp_path / "old"), in_one_process(3))
    weights, made = train(tmp_path / "old", "fsdp", 2, steps=5)
    assert made == [3, 4]
    assert_close(weights, in_one_process(5))


def test_a_rank_at_another_size_reads_little_more_than_its_own_part(tmp_path):
    train(tmp_path, "fsdp", 2, steps=20, width=20_000)

    def script():
        counted, read = [], ranges.fill_from
        ranges.fill_from = lambda file, offset, buffer: (counted.append(len(buffer)), read(file, offset, buffer))
        model, optimizer = set_up("fsdp", 20_000)
        for _ in ddpjob.protect(model, optimizer, output_dir=tmp_path)(range(20)):
            raise AssertionError
        return sum(counted)

    assert max(on_workers(4, script)) < 0.33 * sum(shard_bytes(tmp_path))


@pytest.mark.parametrize("damage", ["missing", "flipped", "cut short", "of an earlier step"])
def test_a_bad_shard_is_named_and_the_whole_checkpoint_is_skipped(tmp_path, damage):
    expected, _ = train(tmp_path, "fsdp", 3, steps=4, **EVERY_STEP)
    shard = tmp_path / "checkpoints/step-4-a1/shard-2.safetensors"
    data = shard.read_bytes()
    shard.unlink()
    if damage == "of an earlier step":
        shutil.copy(tmp_path / "checkpoints/step-3-a1" / shard.name, shard)
    elif damage != "missing":
        shard.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    with pytest.raises(ddpjob.Error, match=r"step-4-a1 is damaged: shard-2\.safetensors"):
        ddpjob.load_weights(shard.parent)
    weights, made = train(tmp_path, "fsdp", 3, steps=4)
    assert made == [3]
    assert f"skipping the damaged checkpoint {shard.parent}: shard-2.safetensors" in log_of(tmp_path)
    assert_same_bits(weights, expected)
    assert_same_bits(ddpjob.load_weights(shard.parent), expected)


def test_with_every_checkpoint_damaged_the_run_does_not_start_over(tmp_path):
    train(tmp_path, "fsdp", 2, steps=2)
    (tmp_path / "checkpoints/step-2-a1/state-1.pt").unlink()
    with pytest.raises(ddpjob.Error, match=r"every checkpoint .* is damaged .*state-1\.pt"):
        train(tmp_path, "fsdp", 2, steps=4)


def test_a_commit_that_one_rank_has_not_finished_does_not_count_and_is_not_mixed_with_a_later_one(tmp_path):
    def lose_commit_of(rank, scale):
        def after_step(model, guard, step):
            with torch.no_grad():
                model[0].weight.mul_(scale if step == 1 else 1)
            if step == 1 and dist.get_rank() == rank:
                wait_for(lambda: list(tmp_path.glob("checkpoints/step-1-*")) or scale == 3, "the first checkpoint")
                saver.Snapshots.store = lambda *_: None
            if step == 2:
                wait_for(lambda: list(tmp_path.glob(f"checkpoints/.tmp-2-*/receipt-{1 - rank}.json")), "a share")
                die()

        with pytest.raises(Killed):
            train(tmp_path, "fsdp", 2, steps=4, after_step=after_step, **EVERY_STEP)

    lose_commit_of(0, scale=2)
    lose_commit_of(1, scale=3)
    assert [each.name for each in tmp_path.glob("checkpoints/step-*")] == ["step-1-a1"]
    weights, made = train(tmp_path, "fsdp", 2, steps=4)
    assert made == [1, 2, 3]
    assert_close(weights, in_one_process(4))
    assert not list(tmp_path.glob("checkpoints/.tmp*"))


def stages(folder, workers, names, steps, **environment):
    """A pipeline by hand, reduced to what matters here: each rank trains other layers."""

    def script():
        dist.init_process_group("gloo")
        torch.manual_seed(rank := dist.get_rank())
        model = nn.ModuleDict({names.format(rank): nn.Linear(5, 1 + rank)})
        optimizer = torch.optim.Adam(model.parameters())
        for step in ddpjob.protect(model, optimizer, output_dir=folder)(range(steps)):
            take_step(model[names.format(rank)], optimizer, step)
            dist.barrier()
        return model.state_dict()

    return on_workers(workers, script, **environment)


def test_stages_are_joined_by_their_names_and_refused_at_another_size(tmp_path):
    by_rank = stages(tmp_path / "first", 3, "layer{}", steps=2)
    joined = {key: each for state in by_rank for key, each in state.items()}
    assert_same_bits(ddpjob.load_weights(tmp_path / "first"), joined)
    before = stored_files(tmp_path / "first")
    with pytest.raises(ddpjob.Error, match=r"cannot be cut for another size or mesh.* Resume with 3 workers"):
        stages(tmp_path / "first", 2, "layer{}", steps=4)
    assert stored_files(tmp_path / "first") == before
    started = stages(tmp_path / "second", 3, "layer{}", steps=0, DDPJOB_INIT_FROM=tmp_path / "first")
    for found, expected in zip(started, by_rank, strict=True):
        assert_same_bits(found, expected)


def test_a_rank_with_several_stages_adds_them_all_and_not_their_copies(tmp_path):
    def script():
        dist.init_process_group("gloo")
        parts = [nn.ModuleDict({f"layer{dist.get_rank() + first}": nn.Linear(5, 1)}) for first in (0, 2)]
        optimizer = torch.optim.SGD([each for part in parts for each in part.parameters()])
        for _ in ddpjob.protect(*parts, copy.deepcopy(parts[0]), optimizer, output_dir=tmp_path)(range(1)):
            take_step(lambda x: sum(layer(x) for part in parts for layer in part.values()), optimizer, 0)
        return parts[0].state_dict() | parts[1].state_dict()

    first, second = on_workers(2, script)
    assert_same_bits(ddpjob.load_weights(tmp_path), first | second)


def test_stages_that_use_one_name_are_not_joined_into_a_wrong_model(tmp_path):
    stages(tmp_path, 2, "layer", steps=2)
    with pytest.raises(ddpjob.Error, match=r"different tensors under one name, layer\."):
        ddpjob.load_weights(tmp_path)


def test_replicas_that_drift_apart_are_named_and_each_keeps_its_own(tmp_path):
    def drift(model, guard, step):
        model[3].bias.data.add_(dist.get_rank() * (step == 1))

    train(tmp_path / "out", "tp", 2, steps=3, after_step=drift, **EVERY_STEP)
    assert "3.bias differs between rank 0 and rank 1 at step 2" in log_of(tmp_path / "out")
    unbroken, _ = train(tmp_path / "unbroken", "tp", 2, steps=6, after_step=drift)
    assert_same_bits(train(tmp_path / "out", "tp", 2, steps=6)[0], unbroken)


def test_no_rank_saves_while_one_shard_is_not_finite(tmp_path):
    def spoil(model, guard, step):
        if step == 2 and dist.get_rank() == 1:
            model[0].weight.to_local().data[0, 0] = torch.nan

    train(tmp_path, "fsdp", 2, steps=3, after_step=spoil, **EVERY_STEP)
    assert sorted(each.name for each in tmp_path.glob("checkpoints/*")) == ["step-1-a1", "step-2-a1"]
    assert "model.0.0.weight is not finite at step 3" in log_of(tmp_path)


def test_a_named_checkpoint_is_whole_when_save_returns(tmp_path):
    def save(model, guard, step):
        if step < 11:
            guard.save("best")
            assert_same_bits(ddpjob.load_weights(tmp_path / "checkpoints/best"), whole_state(model))

    train(tmp_path, "2d", 4, steps=12, after_step=save)
    assert_close(ddpjob.load_weights(tmp_path / "checkpoints/best"), in_one_process(11))
    assert len(list(tmp_path.glob("checkpoints/named/best/*"))) == 1


def test_a_named_checkpoint_on_rank_0_alone_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "CALL_SECONDS", 0.5)
    with pytest.raises(ddpjob.Error, match=r"rank 0 has called save\('best'\) at step 1, and not all other ranks"):
        train(tmp_path, "fsdp", 2, steps=4, after_step=lambda _, guard, step: dist.get_rank() or guard.save("best"))


def test_a_named_checkpoint_right_after_a_safe_point_that_was_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_SMALL_BYTES", 0)  # so the first one waits for a look at the gradients

    def script():
        model, optimizer = set_up("fsdp")
        guard = ddpjob.protect(model, optimizer, output_dir=tmp_path)
        for step in guard(range(3)):
            if step == 1:
                guard.save("best")
            take_step(model, optimizer, step)

    on_workers(2, script, **EVERY_STEP)
    assert_close(ddpjob.load_weights(tmp_path / "checkpoints/best"), in_one_process(1))


@pytest.mark.parametrize("habit", ["rank 0 is late", "no group is left", "no slot fits"])
def test_a_break_with_a_save_leaves_its_checkpoint(tmp_path, monkeypatch, habit):
    if habit == "no slot fits":
        monkeypatch.setattr(cgroup, "available_bytes", lambda: 100)
    if habit == "rank 0 is late":
        monkeypatch.setattr(saver, "CALL_SECONDS", 0.1)

    def script():
        model, optimizer = set_up("fsdp")
        guard = ddpjob.protect(model, optimizer, output_dir=tmp_path)
        for step in guard(range(9)):
            take_step(model, optimizer, step)
            if step < 2:
                continue
            if habit == "no slot fits":
                break
            guard.save()
            if habit == "no group is left":
                dist.barrier()
                dist.destroy_process_group()
            elif dist.get_rank() == 0:
                time.sleep(0.5)
            return
        guard.save()

    on_workers(2, script)
    assert_close(ddpjob.load_weights(tmp_path), in_one_process(3))


def test_without_room_for_slots_commits_go_straight_to_the_volume(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "available_bytes", lambda: 100)
    weights, _ = train(tmp_path, "fsdp", 2, steps=3, **EVERY_STEP)
    assert log_of(tmp_path).count("Checkpoints go straight to the volume") == 1
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 3
    assert_same_bits(ddpjob.load_weights(tmp_path), weights)


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_shards_in_the_scripts_own_objects_and_gradients_that_carry_over_resume_exactly(tmp_path, layout):
    def script(folder, dies_at=None):
        model, optimizer = set_up(layout)
        average, best = {key: each.clone() for key, each in model.state_dict().items()}, {}
        loop = ddpjob.protect(model, optimizer, average, best, output_dir=folder) if folder else iter
        for step in loop(range(8)):
            if step == dies_at:
                wait_for(lambda: list(folder.glob(f"checkpoints/step-{dies_at}-*")), "the checkpoint")
                die()
            if step % 3 == 0:
                optimizer.zero_grad()
            loss_at(model, step).backward()
            optimizer.step()
            for key, each in model.state_dict().items():
                average[key].lerp_(each, 0.3)
            if step == 1:
                best.update(copy.deepcopy(model.state_dict()))
            with torch.no_grad():  # after which FSDP leaves the model gathered
                loss_at(model, 0)
        states = {"model": model.state_dict(), "average": average, "best": best}
        return {(name, key): each for name, state in states.items() for key, each in local_parts(state).items()}

    def local_parts(state):
        return {key: each.to_local() if isinstance(each, DTensor) else each for key, each in state.items()}

    with pytest.raises(Killed):
        on_workers(2, lambda: script(tmp_path, dies_at=5), **EVERY_STEP)
    for resumed, plain in zip(
        on_workers(2, lambda: script(tmp_path)), on_workers(2, lambda: script(None)), strict=True
    ):
        assert_same_bits(resumed, plain)
    assert "resuming at step 5" in log_of(tmp_path)
    assert "may differ" not in log_of(tmp_path)


def test_no_step_is_saved_while_fsdp_holds_back_gradients(tmp_path):
    def script(folder, dies_at=None):
        model, optimizer = set_up("fsdp")
        other = nn.Linear(1, 1)
        each_step = torch.optim.SGD(other.parameters())
        for step in (ddpjob.protect(model, other, optimizer, each_step, output_dir=folder) if folder else iter)(
            range(9)
        ):
            if step == dies_at:
                wait_for(lambda: list(folder.glob("checkpoints/step-*")), "a checkpoint")
                die()
            model.set_requires_gradient_sync(step % 3 == 2)
            loss_at(model, step).backward()
            each_step.step()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return whole_state(model)

    with pytest.raises(Killed):
        on_workers(2, lambda: script(tmp_path, dies_at=5), **EVERY_STEP)
    assert_same_bits(on_workers(2, lambda: script(tmp_path))[0], on_workers(2, lambda: script(None))[0])
    assert "resuming at step 3" in log_of(tmp_path)


def test_gradients_that_the_next_step_clears_are_not_saved(tmp_path):
    train(tmp_path, "fsdp", 2, steps=20, width=20_000)
    assert next(tmp_path.glob("checkpoints/*/rank-0.safetensors")).stat().st_size < 0.1 * shard_bytes(tmp_path)[0]


def test_export_writes_the_whole_model_of_any_checkpoint(tmp_path):
    for layout in ("2d", "ddp"):
        weights, _ = train(tmp_path / layout, layout, 4, steps=2)
        done = export(tmp_path / layout, tmp_path / "model")
        assert (done.returncode, done.stdout) == (0, f"{tmp_path}/model/model.safetensors\n"), done.stderr
        assert_same_bits(safetensors.torch.load_file(tmp_path / "model/model.safetensors"), weights)


def test_from_pretrained_opens_the_export_of_a_model_that_was_built_on_the_meta_device(tmp_path):
    import transformers

    sizes = {"hidden_size": 18, "intermediate_size": 11, "num_hidden_layers": 2, "num_attention_heads": 3}
    config, tokens = (
        transformers.LlamaConfig(vocab_size=13, tie_word_embeddings=True, **sizes),
        torch.arange(12).view(2, 6),
    )
    kind = transformers.LlamaForCausalLM

    def script():
        run = ddpjob.init(output_dir=tmp_path, strategy="fsdp")
        with torch.device("meta"):
            model = kind(config)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in run.epochs(2):
            run.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
        return model(tokens).logits.detach()

    logits = on_workers(2, script)[0]
    exporting.export(str(tmp_path), tmp_path / "model")
    opened, problems = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(opened(tokens).logits, logits)


@pytest.mark.soak
def test_export_refuses_bad_input_and_changes_nothing(tmp_path):
    train(tmp_path, "fsdp", 2, steps=2)
    checkpoint, before = tmp_path / "checkpoints/step-2-a1", stored_files(tmp_path)
    for arguments, cause in [
        ((tmp_path / "nothing", tmp_path / "model"), "there is no checkpoint at"),
        ((tmp_path, checkpoint), "is a checkpoint, which an export would damage"),
        ((tmp_path, tmp_path / "train.log"), "cannot export to"),
    ]:
        done = export(*arguments)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
    assert stored_files(tmp_path) == before
    assert not (tmp_path / "model").exists()


def test_the_older_class_of_fsdp_is_refused_with_the_fix(tmp_path):
    def script():
        model = type("FullyShardedDataParallel", (nn.Sequential,), {})(build())  # the real one needs a GPU
        ddpjob.protect(model, torch.optim.SGD(model.parameters()), output_dir=tmp_path)

    with pytest.raises(ddpjob.Error, match=r"Shard the model with torch\.distributed\.fsdp\.fully_shard"):
        on_workers(1, script)
