"""One loop that runs under `ddpjob.init`, under `ddpjob.protect`, and as plain PyTorch in one process."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(5))
DATA = TensorDataset(X, X.sum(1, keepdim=True).sin())
GLOBAL_BATCH, STEPS_PER_EPOCH = 12, 4


class Habit:
    """A test overrides what its script does differently."""

    epochs = 4
    ddp_kwargs = None

    def set_up(self):
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.02)

    def before_epoch(self, epoch):
        pass

    def before_step(self, step):
        pass

    def after_step(self):
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()

    def after_epoch(self):
        pass

    def plain(self):
        self._build()
        for epoch in range(self.epochs):
            self.before_epoch(epoch)
            for index, (x, y) in enumerate(DataLoader(DATA, GLOBAL_BATCH)):
                self._step(epoch * STEPS_PER_EPOCH + index, self.net, x, y, torch.Tensor.backward)
            self.after_epoch()
        return self.net.state_dict()

    def prepare(self, run, loader):
        return run.prepare(self.net, loader, self.optimizer, self.scheduler, ddp_kwargs=self.ddp_kwargs)[:2]

    def init(self, folder, die_at):
        run = ddpjob.init(output_dir=folder)
        self._build()
        model, loader = self.prepare(run, DataLoader(DATA, GLOBAL_BATCH // run.world_size))
        for epoch in run.epochs(self.epochs):
            self.before_epoch(epoch)
            for x, y in loader:
                _die_if_due(run, die_at)
                self._step(run.step, model, x, y, run.backward)
            self.after_epoch()
        return self.net.state_dict()

    def protect(self, folder, die_at):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo")
        self._build()
        model = nn.parallel.DistributedDataParallel(self.net, **self.ddp_kwargs or {})
        loader = DataLoader(DATA, GLOBAL_BATCH // size, sampler=range(rank, len(DATA), size))
        guard = ddpjob.protect(model, self.optimizer, self.scheduler, output_dir=folder)
        for epoch in guard(range(self.epochs)):
            self.before_epoch(epoch)
            for x, y in guard(loader):
                _die_if_due(guard, die_at)
                self._step(guard.step, model, x, y, torch.Tensor.backward)
            self.after_epoch()
        return self.net.state_dict()

    def train(self, way, folder, workers=2, die_at=None, **environment):
        """Each rank's weights. With `die_at`, the run is killed once that step has its checkpoint."""

        def work():
            return getattr(self, way)(folder, die_at)

        if die_at is None:
            return on_workers(workers, work, **environment)
        with pytest.raises(Killed):
            on_workers(workers, work, DDPJOB_CHECKPOINT_EVERY_STEPS=die_at, **environment)
        return None

    def expected(self):
        return on_workers(1, self.plain)[0]

    def _build(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.scheduler = None
        self.set_up()

    def _step(self, step, model, x, y, backward):
        self.before_step(step)
        loss = nn.functional.mse_loss(model(x), y)
        if loss.requires_grad:
            backward(loss)
        self.optimizer.step()
        self.after_step()


def _die_if_due(run, step):
    if run.step == step:
        wait_for(lambda: list(run.output_dir.glob(f"checkpoints/step-{step}-*")), "the checkpoint")
        die()


def assert_close(results, expected):
    for weights in results:
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)
