"""An optimizer or a scheduler that steps must be part of the state. It is refused at the first start otherwise."""

import pytest
import torch
from torch.optim import lr_scheduler

import ddpjob
from support.guarded import log_of
from support.habits import Habit, assert_close


class Warmup:
    """As another library would write it."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.001 * self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def second_optimizer(habit):
    return torch.optim.Adam(habit.net[0].parameters())


def slow_schedule(habit):
    """It would change no rate in this run."""
    return lr_scheduler.StepLR(habit.optimizer, 100)


def chain(habit):
    return lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(habit.optimizer, 0.9), slow_schedule(habit)])


class StepsAnother(Habit):
    def __init__(self, make, each="step", given_to=None):
        self.make, self.each, self.given_to = make, each, given_to

    def set_up(self):
        super().set_up()
        self.other = self.make(self)

    def prepare(self, run, loader):
        prepared = super().prepare(run, loader)
        if self.given_to:
            run.prepare(self.other) if self.given_to == "prepare" else run.register("other", self.other)
        return prepared

    def after_step(self):
        if self.each == "step":
            self.other.step()
        super().after_step()

    def after_epoch(self):
        if self.each == "epoch":
            self.other.step()


@pytest.mark.parametrize(
    ("make", "each", "name", "given_to"),
    [
        (second_optimizer, "step", "optimizer Adam", "prepare"),
        (slow_schedule, "epoch", "scheduler StepLR", "prepare"),
        (chain, "step", "scheduler (Chained|Exp|Step).*", "register"),
        (lambda habit: Warmup(habit.optimizer), "step", "scheduler Warmup", "prepare"),
    ],
)
def test_what_steps_unprepared_is_refused_and_resumes_once_it_is_given(tmp_path, make, each, name, given_to):
    with pytest.raises(ddpjob.Error, match=f"the {name} steps and was not prepared.*run.prepare"):
        StepsAnother(make, each).train("init", tmp_path / "refused", 1)
    mended = StepsAnother(make, each, given_to)
    mended.train("init", tmp_path / "mended", die_at=6)
    assert_close(mended.train("init", tmp_path / "mended"), mended.expected())
    assert "has changed" not in log_of(tmp_path / "mended")


def test_a_scheduler_that_is_made_inside_the_loop_is_refused(tmp_path):
    class NewInEachEpoch(Habit):
        def before_epoch(self, epoch):
            if epoch:
                self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 4)

    with pytest.raises(ddpjob.Error, match="the scheduler CosineAnnealingLR steps and was not prepared"):
        NewInEachEpoch().train("init", tmp_path, 1)


def test_an_idle_scheduler_and_the_optimizer_of_a_probe_leave_nothing_behind(tmp_path):
    class FitsAProbe(StepsAnother):
        def after_epoch(self):
            self.optimizer.param_groups[0]["lr"] *= 0.5
            optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))])
            scheduler = lr_scheduler.StepLR(optimizer, 1)
            for _ in range(3):
                optimizer.step()
                scheduler.step()

    habit = FitsAProbe(slow_schedule, each="never")
    assert_close(habit.train("init", tmp_path, 1), habit.expected())
    assert "may differ" not in log_of(tmp_path)
