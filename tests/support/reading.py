"""A small problem for tests of how `Run` reads data, with plain PyTorch in one process as the reference."""

import multiprocessing
import signal

import pytest
import torch
from torch import nn

import ddpjob
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(3))


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, x):
    return (model(x) - x.sum(dim=1, keepdim=True).sin()).square().mean()


def plain_step(model, optimizer, x):
    loss_of(model, x).backward()
    optimizer.step()
    optimizer.zero_grad()


def plain(batches):
    model, optimizer = parts()
    for x in batches:
        plain_step(model, optimizer, x)
    return model.state_dict()


class Training:
    def __init__(self, folder, dies_at=None):
        self.run = ddpjob.init(output_dir=folder, checkpoint_every_steps=dies_at or 0)
        self.bare, optimizer = parts()
        self.model, self.optimizer = self.run.prepare(self.bare, optimizer)
        self._dies_at = dies_at

    def step(self, x):
        if self.run.step == self._dies_at:
            wait_for(lambda: list(self.run.output_dir.glob(f"checkpoints/step-{self._dies_at}-*")), "the checkpoint")
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for process in multiprocessing.active_children():  # as the agent would
                process.kill()
            self.run.gather(None)
            die()
        self.run.backward(loss_of(self.model, x))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def epochs(self, loader, count=3, **options):
        loader = self.run.prepare(loader, **options)
        for _ in self.run.epochs(count):
            for x in loader:
                self.step(x)


def train(script, folder, workers=2, dies_at=None, **environment):
    def work():
        training = Training(folder, dies_at)
        script(training)
        return training.bare.state_dict()

    return on_workers(workers, work, **environment)[-1]


def kill(script, folder, step, workers=2):
    with pytest.raises(Killed):
        train(script, folder, workers, step)


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


def assert_right(script, folder, expected, kill_at, workers=2):
    """Without a fault it is what plain PyTorch gives, and after a kill it has the same bits."""
    calm = train(script, folder / "calm", workers)
    if expected is not None:
        assert_close(calm, expected)
    kill(script, folder / "killed", kill_at, workers)
    assert_same_bits(train(script, folder / "killed", workers), calm)
    log = (folder / "killed/train.log").read_text()
    assert f"resuming at step {kill_at} " in log
    assert "may differ" not in log
    return calm
