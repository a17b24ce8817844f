"""A small training set-up for tests of `ddpjob.protect`, which can die at a step and be compared with plain PyTorch."""

import contextlib
import multiprocessing
import os
import random
import signal

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

import ddpjob
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers


class Noisy(Dataset):
    """Each sample draws from all three default generators."""

    def __init__(self, length=80):
        self.x = torch.randn(length, 3, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(3) + random.random() + float(numpy.random.rand()))


class _NoGuard:
    def __init__(self, training):
        self._training = training

    def __call__(self, iterable):
        return iterable

    @property
    def step(self):
        return self._training.steps_done


class Training:
    # It counts the steps of one attempt. In a slot, the guard does not take it for a variable to restore.
    __slots__ = ("__dict__", "steps_done")

    def __init__(self, folder, die_at=None):
        """Without a folder it is plain PyTorch. It dies in the step after `die_at`, once that has its checkpoint."""
        self.folder, self._die_at, self.steps_done = folder, die_at, 0
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if self.size > 1:
            dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.bare = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1))
        self.model = nn.parallel.DistributedDataParallel(self.bare) if self.size > 1 else self.bare
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(1 + self.rank)

    def protect(self, *objects, **named):
        if self.folder is None:
            self.guard = _NoGuard(self)
        else:
            self.guard = ddpjob.protect(self.model, self.optimizer, *objects, output_dir=self.folder, **named)
        return self.guard

    def backward(self, x):
        if self._die_at is not None and self.guard.step >= self._die_at:
            wait_for(lambda: list(self.folder.glob("checkpoints/step-*")), "a checkpoint", seconds=20)
            with contextlib.suppress(AssertionError):  # not every step has a safe point
                wait_for(lambda: list(self.folder.glob(f"checkpoints/step-{self._die_at}-*")), "", seconds=0.3)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for process in multiprocessing.active_children():  # as the agent would
                process.kill()
            die()
        (self.model(x) - x.sum(dim=1, keepdim=True).sin()).square().mean().backward()

    def step(self, x=None):
        self.backward(torch.randn(4, 3) if x is None else x)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps_done += 1


def run(script, folder, die_at=None, workers=1, **environment):
    """Each rank's weights, what its script has returned, and the steps that it has made in this attempt."""

    def train():
        training = Training(folder, die_at)
        return script(training), training.bare.state_dict(), training.steps_done

    return on_workers(workers, train, DDPJOB_CHECKPOINT_EVERY_STEPS=int(die_at is not None), **environment)


def interrupt(script, folder, *steps, workers=1):
    for step in steps:
        with pytest.raises(Killed):
            run(script, folder, step, workers)


def assert_resumes_exactly(script, folder, *steps, workers=1):
    """Returns how many steps the last attempt has made."""
    interrupt(script, folder, *steps, workers=workers)
    resumed, plain = run(script, folder, workers=workers), run(script, None, workers=workers)
    for (result, weights, done), (plain_result, plain_weights, plain_done) in zip(resumed, plain, strict=True):
        assert_same_bits(weights, plain_weights)
        assert result == plain_result
        assert done < plain_done
    assert "may differ" not in log_of(folder)
    return resumed[0][2]


def log_of(folder):
    return (folder / "train.log").read_text() if (folder / "train.log").exists() else ""


def stored_files(folder):
    return {path: path.read_bytes() for path in folder.glob("checkpoints/*/*")}
