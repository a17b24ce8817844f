"""Samplers, datasets and generators with state of their own give the same bits after a resume."""

import os
import random

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import ddpjob
from support import guarded
from support.reading import X, assert_right, parts, plain, plain_step, train
from support.workers import on_one_worker


class Shuffler(data.Sampler):
    def __init__(self):
        self.order, self.generator = list(range(len(X))), random.Random(1)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)

    def state_dict(self):
        return {"order": list(self.order)}

    def load_state_dict(self, state):
        self.order = state["order"]


class Curriculum(data.Dataset):
    level = 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * (1 + self.level / 4)


class Drifting(Curriculum):
    def __init__(self):
        self.fetched, self.generator = 0, random.Random(2)

    def __getitem__(self, index):
        self.fetched += 1
        return X[index] + self.fetched / 100 + self.generator.random()


class Rotating(data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(X.roll(self.passes, 0))


@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (lambda size: DataLoader(X, size, sampler=Shuffler()), 2),
        (lambda size: DataLoader(Rotating(), size), 2),
        (lambda size: DataLoader(Drifting(), size), 1),
        (lambda size: DataLoader(Drifting(), size, num_workers=2, persistent_workers=True), 1),
    ],
    ids=["sampler", "stream", "dataset", "persistent processes"],
)
def test_state_that_reading_changes(tmp_path, make, workers):
    expected = on_one_worker(lambda: plain(x for loader in [make(6)] for _ in range(3) for x in loader))
    assert_right(lambda training: training.epochs(make(6 // workers)), tmp_path, expected, 9, workers)


def test_each_rank_gets_its_own_datasets_state_back_in_a_second_loop(tmp_path):
    def script(training):
        dataset = Drifting()
        dataset.generator.seed(training.run.rank)
        loader = training.run.prepare(DataLoader(dataset, 3))
        for count in (3, 8):
            for x in training.run.steps(loader, count):
                training.step(x)

    assert_right(script, tmp_path, None, 9)


def test_a_registered_sampler_that_the_loop_changes(tmp_path):
    def script(training):
        sampler = Shuffler()
        loader = training.run.prepare(DataLoader(X, 3, sampler=sampler))
        training.run.register("sampler", sampler)
        for _ in training.run.epochs(3):
            for x in loader:
                training.step(x)
                sampler.order = sampler.order[1:] + sampler.order[:1]

    sampler, batches = Shuffler(), []
    for _ in range(3):
        batches += X[list(sampler)].split(6)
        sampler.order = sampler.order[4:] + sampler.order[:4]
    assert_right(script, tmp_path, plain(batches), 6)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["own", "persistent"])
def test_a_dataset_that_the_script_changes_in_each_epoch(tmp_path, options):
    def script(training):
        dataset = Curriculum()
        loader = training.run.prepare(DataLoader(dataset, 3, **options))
        for _ in training.run.epochs(3):
            dataset.level += 1
            for x in loader:
                training.step(x)

    assert_right(script, tmp_path, plain(x * (1 + level / 4) for level in (1, 2, 3) for x in X.split(6)), 6)


def test_persistent_processes_stay_until_something_that_they_read_changes(tmp_path):
    def read():
        run, level = ddpjob.init(output_dir=tmp_path), 0
        loader = DataLoader([0], num_workers=1, persistent_workers=True, collate_fn=lambda _: (level, os.getpid()))
        loader, seen = run.prepare(loader), []
        for epoch in run.epochs(3):
            level = epoch // 2
            seen += list(iter(loader))
        return seen

    levels, processes = zip(*on_one_worker(read), strict=True)
    assert levels == (0, 0, 1)
    assert processes[0] == processes[1] != processes[2]


def test_the_scripts_own_generator_is_kept_for_each_rank(tmp_path):
    def script(training):
        noise = torch.Generator().manual_seed(training.run.rank)
        loader = training.run.prepare(DataLoader(X, 3))
        for _ in training.run.epochs(2):
            scale = torch.rand((), generator=noise)
            for x in loader:
                training.step(x + scale * torch.randn(3, 3, generator=noise))

    (model, optimizer), ranks = parts(), [torch.Generator().manual_seed(rank) for rank in range(2)]
    for _ in range(2):
        scales = [torch.rand((), generator=each) for each in ranks]
        for x in X.split(6):
            noise = [scale * torch.randn(3, 3, generator=each) for scale, each in zip(scales, ranks, strict=True)]
            plain_step(model, optimizer, x + torch.cat(noise))
    assert_right(script, tmp_path, model.state_dict(), 6)


def test_a_generator_that_no_snapshot_holds_is_named_and_one_from_before_the_loop_adds_no_file(tmp_path):
    def script(training):
        split = torch.Generator().manual_seed(0)
        loader = training.run.prepare(DataLoader(data.random_split(X, [18, 6], split)[0], 3))
        for epoch in training.run.epochs(1):
            late = random.Random(epoch)
            for x in loader:
                training.step(x + late.random())

    train(script, tmp_path)
    assert "draws from the generator late" in (tmp_path / "train.log").read_text()
    files = {file.name for file in tmp_path.glob("checkpoints/step-*/*")}
    assert files == {"manifest.json", "model.safetensors", "optimizer.safetensors", "state.pt"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Curriculum(), 3, sampler=Shuffler()),
        lambda: DataLoader(Curriculum(), 3, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Drifting(), 3),
        lambda: DataLoader(Drifting(), 3, num_workers=1, persistent_workers=True),
    ],
    ids=["sampler", "told the epoch", "dataset", "persistent processes"],
)
def test_protect_keeps_such_state_too(tmp_path, make):
    def script(training):
        loader, guard = make(), training.protect()
        for _ in guard(range(3)):
            loader.dataset.level += 1
            for x in guard(loader):
                training.step(x)

    guarded.assert_resumes_exactly(script, tmp_path, 14)
