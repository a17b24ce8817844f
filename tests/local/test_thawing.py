"""Weights that thaw or freeze during a run give the result of one plain process, and the same bits after a kill."""

import pytest
import torch

from support.guarded import log_of
from support.habits import Habit, assert_close
from support.trainee import FULL_STORMS, assert_same_bits


class AddsGroupsOnce(Habit):
    """A resume in that epoch adds the group again, and a later resume never does."""

    def set_up(self):
        self.net[:3].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.net[4].parameters(), lr=0.02)

    def before_epoch(self, epoch):
        if epoch in (1, 2):
            layer = self.net[4 - 2 * epoch].requires_grad_(True)
            self.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.01 / epoch})


class AddsWhatIsFrozen(AddsGroupsOnce):
    def before_epoch(self, epoch):
        if epoch >= 1 and not self.net[0].weight.requires_grad:
            self.optimizer.add_param_group({"params": self.net[0].requires_grad_(True).parameters()})


class FreezesInAStep(Habit):
    """The frozen layer keeps gradients of zero, so its weight decay goes on."""

    def before_step(self, step):
        if step in (3, 11):
            self.net[0].requires_grad_(step == 11)

    def after_step(self):
        self.optimizer.zero_grad(set_to_none=False)


class ThawsAllOfIt(Habit):
    def set_up(self):
        super().set_up()
        self.net.requires_grad_(False)

    def before_epoch(self, epoch):
        if epoch == 1:
            self.net.requires_grad_(True)


class ThawsAndLooksForUnused(Habit):
    ddp_kwargs = {"find_unused_parameters": True, "gradient_as_bucket_view": True}  # noqa: RUF012

    def set_up(self):
        super().set_up()
        self.net[2].requires_grad_(False)

    def before_epoch(self, epoch):
        self.net[2].requires_grad_(epoch == 1)


class FreezesAStaticGraph(FreezesInAStep):
    ddp_kwargs = {"static_graph": True}  # noqa: RUF012


CASES = [
    (AddsGroupsOnce, "init", 3, (6, 13)),
    (AddsGroupsOnce, "protect", 3, (6, 13)),
    (AddsWhatIsFrozen, "init", 2, (5,)),
    (FreezesInAStep, "init", 3, (4, 11)),
    (FreezesInAStep, "protect", 2, (5,)),
    (ThawsAllOfIt, "init", 3, (9,)),
    (ThawsAndLooksForUnused, "init", 3, (9,)),
    (FreezesAStaticGraph, "init", 2, (5,)),
]
if FULL_STORMS:
    HABITS = (AddsGroupsOnce, AddsWhatIsFrozen, FreezesInAStep, ThawsAndLooksForUnused)
    CASES += [(habit, way, 3, (2, 4, 5, 8, 11, 14)) for habit in HABITS for way in ("init", "protect")]


@pytest.mark.parametrize(("habit", "way", "workers", "kills"), CASES)
@pytest.mark.storm
def test_weights_may_thaw_and_freeze_during_a_run(tmp_path, habit, way, workers, kills):
    calm = habit().train(way, tmp_path / "calm", workers)
    assert_close(calm, habit().expected())
    for step in kills:
        habit().train(way, tmp_path / "killed", workers, die_at=step)
    for weights in habit().train(way, tmp_path / "killed", workers):
        assert_same_bits(weights, calm[0])
    log = log_of(tmp_path / "killed")
    assert f"resuming at step {kills[-1]}" in log
    assert "may differ" not in log
    assert "has changed" not in log


def test_a_run_that_has_thawed_resumes_at_another_size(tmp_path):
    AddsGroupsOnce().train("init", tmp_path, 1, die_at=9)
    assert_close(AddsGroupsOnce().train("init", tmp_path, 2), AddsGroupsOnce().expected())


def test_a_parameter_that_no_resume_could_find_is_named_at_the_first_start(tmp_path):
    class AddsAStranger(Habit):
        def before_step(self, step):
            if step == 2:
                self.optimizer.add_param_group({"params": torch.nn.Parameter(torch.ones(1))})

    AddsAStranger().train("init", tmp_path, 1)
    assert "in none of the run's models" in log_of(tmp_path)
