"""Each `init` or `protect` of a script is a run of its own, and a checkpoint is no output folder."""

import gc
import json
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ddpjob
from ddpjob.files import why_no_output_folder
from support.local import write_script
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_one_worker, on_workers

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def fresh(fold):
    torch.manual_seed(fold)
    model = nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer, x):
    nn.functional.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
    optimizer.zero_grad()


def plain(fold, steps=8):
    model, optimizer = fresh(fold)
    for x in (X.split(6) * 2)[:steps]:
        step(model, optimizer, x)
    return model.state_dict()


def die_after_a_commit(folder):
    wait_for(lambda: list(folder.glob("checkpoints/step-4-*")), "the commit")
    die()


@pytest.mark.parametrize("form", ["one folder", "a folder each", "break", "a group each"])
def test_each_init_is_a_run_that_resumes(tmp_path, form):
    folders = [tmp_path / name for name in ("abc" if form == "a folder each" else ("", "run-2", "run-3"))]

    def folds(dies):
        results, steps = [], 0
        for fold, folder in enumerate(folders):
            run = ddpjob.init(output_dir=folder if form == "a folder each" else tmp_path, checkpoint_every_steps=4)
            bare, optimizer = fresh(fold)
            model, optimizer, loader = run.prepare(bare, optimizer, DataLoader(X, 3))
            for x in run.steps(loader, 8):
                if dies and (fold, run.step) == (1, 5):
                    die_after_a_commit(folder)
                step(model, optimizer, x)
                run.report(fold=fold)
                steps += 1
                if form == "break" and run.step >= 5:
                    run.save()
                    break
            results.append(ddpjob.load_weights(run.export(model, "model.pt")))
            if form == "a group each":
                dist.destroy_process_group()
        return results, steps

    with pytest.raises(Killed):
        on_workers(2, lambda: folds(dies=True))
    length = 6 if form == "break" else 8
    for results, steps in on_workers(2, lambda: folds(dies=False)):
        assert steps == 2 * length - 4
        torch.testing.assert_close(results, [plain(fold, length) for fold in range(3)])
    for fold, folder in enumerate(folders):
        torch.testing.assert_close(ddpjob.load_weights(folder), plain(fold, length))
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        assert [(each["step"], each["fold"]) for each in lines] == [(number + 1, fold) for number in range(length)]
        assert (folder / "train.log").read_text().count("resuming at") == (fold < 2)


@pytest.mark.parametrize("persistent", [False, True])
def test_each_protect_is_a_run_that_resumes_with_the_plain_scripts_bits(tmp_path, persistent):
    def folds(protects, dies=False):
        torch.manual_seed(0)  # once, so each fold draws on from where the last one has stopped
        shared, results = DataLoader(X, 6, shuffle=True, num_workers=int(persistent), persistent_workers=persistent), []
        for fold in range(3):
            model = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            loader = shared if persistent else DataLoader(X[fold:], 6, shuffle=True)
            guard = ddpjob.protect(model, optimizer, scheduler, output_dir=tmp_path) if protects else iter
            for _ in guard(range(2)):
                for x in guard(loader):
                    if dies and (fold, guard.step) == (1, 5):
                        die_after_a_commit(guard.own_dir)
                    step(model, optimizer, x)
                scheduler.step()
            results.append(model.state_dict())
        return results

    with pytest.raises(Killed):
        on_one_worker(lambda: folds(protects=True, dies=True), DDPJOB_CHECKPOINT_EVERY_STEPS=4)
    resumed = on_one_worker(lambda: folds(protects=True))
    for ours, expected in zip(resumed, on_one_worker(lambda: folds(protects=False)), strict=True):
        assert_same_bits(ours, expected)
    assert "resuming at step 4" in (tmp_path / "run-2/train.log").read_text()


def trained(folder, steps=2, **options):
    run = ddpjob.init(output_dir=folder, **options)
    bare, optimizer = fresh(0)
    model, optimizer, loader = run.prepare(bare, optimizer, DataLoader(X, 6 // run.world_size))
    for x in run.steps(loader, steps):
        step(model, optimizer, x)
        run.save("best")
    return run, bare


def test_an_ended_run_lets_go_of_its_model_and_its_files(tmp_path):
    def sweep():
        models, files = [], []
        for _ in range(8):
            models.append(weakref.ref(trained(tmp_path)[1]))
            gc.collect()
            files.append(len(list(Path("/proc/self/fd").iterdir())))
        return [each() is None for each in models[:5]], files[-1] - files[2]

    for are_gone, more_files in on_workers(2, sweep):
        assert all(are_gone)
        assert more_files < 10  # a thread may not have closed its own yet


def test_a_later_run_shares_the_output_folder_and_must_say_whose_checkpoint_it_loads(tmp_path):
    def script():
        first, second = trained(tmp_path, 2)[0], trained(tmp_path, 3)[0]
        assert (first.own_dir, second.output_dir, second.own_dir) == (tmp_path, tmp_path, tmp_path / "run-2")
        with pytest.raises(ddpjob.Error, match="not clear whose weights"):
            ddpjob.load_weights(second.output_dir / "checkpoints/best")
        return [ddpjob.load_weights(each / "checkpoints/best") for each in (tmp_path / "run-1", second.own_dir)]

    torch.testing.assert_close(on_one_worker(script), [plain(0, 2), plain(0, 3)])


def init_in_a_loop(run, folder):
    for _ in run.epochs(1):
        ddpjob.init(output_dir=folder)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (init_in_a_loop, "that run is still in its loop"),
        (lambda run, folder: [ddpjob.init(output_dir=folder), run.save()], "this run has ended"),
        (lambda run, folder: [ddpjob.init(output_dir=folder), list(run.epochs(1))], "this run has ended"),
        (lambda run, folder: ddpjob.protect(*fresh(0)), "all in the same way"),
    ],
)
def test_runs_that_overlap_are_refused(tmp_path, mistake, message):
    with pytest.raises(ddpjob.Error, match=message):
        on_one_worker(lambda: mistake(trained(tmp_path)[0], tmp_path))


FOLDS = """
import os, signal, ddpjob, torch

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
for fold, steps in enumerate([99, 8]):
    run = ddpjob.init(checkpoint_every_steps=1)
    torch.manual_seed(fold)
    bare = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(bare.parameters(), lr=0.1, momentum=0.9)
    model, optimizer, loader = run.prepare(bare, optimizer, torch.utils.data.DataLoader(X, 3))
    for x in run.steps(loader, steps):
        if fold == 1 and run.is_main and run.step == int(os.environ["DDPJOB_ATTEMPT"]) <= 4:
            os.kill(os.getpid(), signal.SIGKILL)
        run.backward(torch.nn.functional.mse_loss(model(x), x[:, :1]))
        optimizer.step()
        optimizer.zero_grad()
        if run.step == 6 and fold == 0:
            break
"""


def test_a_job_counts_on_through_its_runs_so_kills_in_a_later_one_are_no_crash_loop(start, tmp_path):
    run = start(script=write_script(tmp_path, FOLDS), nodes=2)
    status = run.succeeds()
    assert (status["restarts"], status["protection"]) == (4, "Exact")
    assert (status["progress"]["step"], status["progress"]["totalSteps"]) == (15, 15)
    assert status["lastCheckpoint"] == {"step": 15, "path": f"{run.output}/run-2/checkpoints/step-8-a5"}
    torch.testing.assert_close(ddpjob.load_weights(run.output), plain(0, 7))
    torch.testing.assert_close(ddpjob.load_weights(run.output / "run-2"), plain(1))


@pytest.mark.parametrize("inside", ["checkpoints/step-2-a1", "checkpoints/step-2", "checkpoints/best", "checkpoints"])
def test_a_checkpoint_is_refused_as_an_output_folder_and_the_one_that_is_named_resumes(tmp_path, inside):
    on_one_worker(lambda: trained(tmp_path)[0].step)
    before = set(tmp_path.rglob("*"))
    for call in (ddpjob.init, lambda **options: ddpjob.protect(*fresh(0), **options)):
        with pytest.raises(ddpjob.Error, match="output folder") as refusal:
            on_one_worker(lambda call=call: call(output_dir=tmp_path / inside))
    assert set(tmp_path.rglob("*")) == before
    meant = Path(re.search(r", use (\S+)\.( |$)", str(refusal.value))[1])
    assert meant == tmp_path
    torch.testing.assert_close(on_one_worker(lambda: trained(meant, 5)[1].state_dict()), plain(0, 5))
    assert "resuming at step 2" in (tmp_path / "train.log").read_text()


def test_a_copied_checkpoint_is_refused_too_and_folders_that_only_look_alike_are_not(tmp_path):
    on_one_worker(lambda: trained(tmp_path / "out")[0].step)
    copy = shutil.copytree(tmp_path / "out/checkpoints/best", tmp_path / "copy")
    assert "move it to OUT/checkpoints/step-<its step>-a1" in why_no_output_folder(copy)
    shutil.move(copy, tmp_path / "new/checkpoints/step-2-a1")
    torch.testing.assert_close(on_one_worker(lambda: trained(tmp_path / "new", 5)[1].state_dict()), plain(0, 5))
    assert "resuming at step 2" in (tmp_path / "new/train.log").read_text()
    for name in ("checkpoints", "checkpoints/step-3", "out/checkpoints/experiment"):
        on_one_worker(lambda name=name: trained(tmp_path / name)[0].step)
        assert why_no_output_folder(tmp_path / name) is None


def test_the_command_refuses_a_checkpoint_before_it_writes_there(start, tmp_path):
    on_one_worker(lambda: trained(tmp_path / "out")[0].step)
    before = set((tmp_path / "out").rglob("*"))
    run = start(write_script(tmp_path, ""), output="out/checkpoints/step-2-a1")
    assert run.process.wait(120) != 0
    assert f"use {tmp_path / 'out'}. " in run.printed
    assert "Traceback" not in run.printed
    assert set((tmp_path / "out").rglob("*")) == before
