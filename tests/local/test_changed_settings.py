"""A resume takes the settings that the user has changed, says so, and refuses those that have no clear meaning."""

import pytest
import torch
from torch.optim import lr_scheduler

import ddpjob
from support.guarded import log_of, stored_files
from support.habits import Habit, assert_close
from support.trainee import assert_same_bits
from support.workers import on_one_worker

CHANGED_AT = 6


def cosine(optimizer, length):
    return lr_scheduler.CosineAnnealingLR(optimizer, length, eta_min=0.001)


def linear(optimizer, length):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)


def one_cycle(optimizer, length):
    return lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=length)


def warm_cosine(optimizer, length):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), cosine(optimizer, length)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


class Tuned(Habit):
    def __init__(self, schedule=None, length=16, **options):
        self.schedule, self.length, self.options = schedule, length, {"lr": 0.02, **options}

    def set_up(self):
        self.optimizer, self.scheduler = self.make(self.net.parameters())

    def make(self, parameters):
        optimizer = torch.optim.AdamW(parameters, **self.options)
        return optimizer, self.schedule and self.schedule(optimizer, self.length)


class PreparedLate(Tuned):
    def prepare(self, run, loader):
        self.optimizer = run.prepare(torch.optim.AdamW(self.net.parameters(), **self.options))
        self.scheduler = run.prepare(self.schedule(self.optimizer, self.length))
        return run.prepare(self.net, loader)


class Switching(Habit):
    """Plain PyTorch that follows one script's settings, and from a step on those of another."""

    def __init__(self, first, second):
        self.scripts = first, second

    def set_up(self):
        super().set_up()
        self.both = [script.make([torch.nn.Parameter(torch.ones(1))]) for script in self.scripts]

    def before_step(self, step):
        settings = self.both[step >= CHANGED_AT][0].param_groups[0]
        self.optimizer.param_groups[0].update({name: settings[name] for name in ("lr", "betas", "weight_decay")})
        for optimizer, scheduler in self.both:
            optimizer.step()
            if scheduler:
                scheduler.step()


@pytest.mark.parametrize(
    ("way", "first", "second", "said"),
    [
        ("init", Tuned(), Tuned(lr=0.005, weight_decay=0.3), "lr from 0.02 to 0.005, weight_decay from 0.01 to 0.3"),
        ("init", Tuned(cosine), Tuned(cosine, 40), "T_max of CosineAnnealingLR from 16 to 40"),
        ("init", Tuned(linear), Tuned(linear, 40), "length in the schedule's function from 16 to 40"),
        ("init", PreparedLate(one_cycle), PreparedLate(one_cycle, 30, lr=0.05), "total_steps of OneCycleLR from 16"),
        ("protect", Tuned(cosine), Tuned(cosine, lr=0.05), "lr from 0.02 to 0.05"),
        ("protect", Tuned(warm_cosine), Tuned(warm_cosine, 40), "T_max of SequentialLR from 16 to 40"),
    ],
)
def test_a_changed_setting_takes_effect_once(tmp_path, way, first, second, said):
    first.train(way, tmp_path, die_at=CHANGED_AT)
    second.train(way, tmp_path, die_at=9)
    assert_close(second.train(way, tmp_path), Switching(first, second).expected())
    assert log_of(tmp_path).count("the script has changed") == log_of(tmp_path).count(said) == 1


class HalvedByHand(Tuned):
    def after_epoch(self):
        self.optimizer.param_groups[0]["lr"] *= 0.5


def test_a_rate_that_the_script_has_moved_is_scaled(tmp_path):
    class Reference(HalvedByHand):
        def before_step(self, step):
            self.optimizer.param_groups[0]["lr"] *= 3 if step == CHANGED_AT else 1

    HalvedByHand().train("init", tmp_path, 1, die_at=CHANGED_AT)
    assert_close(HalvedByHand(lr=0.06).train("init", tmp_path, 1), Reference().expected())


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Tuned(), Tuned(amsgrad=True), "amsgrad from False to True.*Set it back to False"),
        (Tuned(one_cycle), Tuned(one_cycle, 4), "does not reach its step 6"),
        (HalvedByHand(cosine), HalvedByHand(cosine, 40), "T_max .* does not follow from that scheduler's steps alone"),
    ],
)
def test_a_change_with_no_clear_meaning_is_refused_and_can_be_taken_back(tmp_path, first, second, message):
    first.train("init", tmp_path, 1, die_at=CHANGED_AT)
    before = stored_files(tmp_path)
    with pytest.raises(ddpjob.Error, match=message):
        second.train("init", tmp_path, 1)
    assert stored_files(tmp_path) == before
    assert_same_bits(first.train("init", tmp_path, 1)[0], first.expected())


def test_a_resize_changes_no_setting_and_logs_none(tmp_path):
    Tuned(cosine).train("init", tmp_path, 2, die_at=CHANGED_AT)
    assert_close(Tuned(cosine).train("init", tmp_path, 1), Tuned(cosine).expected())
    assert "AdamW" not in log_of(tmp_path)


@pytest.mark.parametrize("attempt", [1, 2])
def test_a_rate_that_follows_the_number_of_workers_is_kept(tmp_path, attempt):
    Tuned(lr=0.02).train("init", tmp_path, 2, die_at=CHANGED_AT)
    assert_close(Tuned(lr=0.01).train("init", tmp_path, 1, DDPJOB_ATTEMPT=attempt), Tuned().expected())
    assert ("keeps its stored settings" in log_of(tmp_path)) == (attempt == 1)


def test_a_rate_that_is_computed_between_two_loops_is_no_change(tmp_path):
    class TwoPhases(Tuned):
        def init(self, folder, last_steps):
            run = ddpjob.init(output_dir=folder)
            self._build()
            model, loader = self.prepare(run, torch.utils.data.DataLoader(torch.ones(8, 4), 2))
            for x in run.steps(loader, 3):
                self._step(run.step, model, x, x[:, :1], run.backward)
            rate = self.optimizer.param_groups[0]["lr"]
            self.optimizer, self.scheduler = run.prepare(torch.optim.SGD(self.net.parameters(), rate)), None
            for x in run.steps(loader, last_steps):
                self._step(run.step, model, x, x[:, :1], run.backward)
            return self.net.state_dict()

    def train(folder, steps):
        return on_one_worker(lambda: TwoPhases(cosine, 5).init(tmp_path / folder, steps))

    train("resumed", 2)
    assert_same_bits(train("resumed", 4), train("whole", 4))
