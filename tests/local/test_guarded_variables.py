"""What a loop changes and `ddpjob.protect` did not get is restored if it is small and plain, and else admitted."""

import copy
import random
import signal

import pytest
import torch

from support.guarded import assert_resumes_exactly, interrupt, log_of, run


def a_counter(training):
    guard, count = training.protect(), 0
    for _ in guard(range(3)):
        for _ in guard(range(4)):
            count += 1
            training.optimizer.param_groups[0]["lr"] = 0.001 * count
            training.step()
    return count


def the_best_weights(training):
    guard, best, best_epoch = training.protect(), copy.deepcopy(training.bare.state_dict()), None
    for epoch in guard(range(3)):
        for _ in guard(range(4)):
            training.step()
        if epoch == 0:
            best, best_epoch = copy.deepcopy(training.bare.state_dict()), epoch
    training.bare.load_state_dict(best)
    return best_epoch


def a_batch_that_is_fetched_ahead(training):
    data = torch.randn(40, 3)
    guard, x = training.protect(), data[:3]
    for index in guard(range(12)):
        training.step(x + data.mean())
        x = data[index : index + 3]


def a_list_that_is_shuffled_in_place(training):
    guard, data, order = training.protect(), torch.randn(12, 3), list(range(12))
    for _ in guard(range(3)):
        random.shuffle(order)
        for start in guard(range(0, 12, 3)):
            training.step(data[order[start : start + 3]])


def a_protected_name_that_gets_another_object(training):
    center = torch.zeros(3)
    for _ in training.protect(center=center)(range(12)):
        x = torch.randn(4, 3) + 1
        center = 0.9 * center + 0.1 * x.mean(dim=0)
        training.step(x - center)


class Meter:
    def __init__(self):
        self.total, self.values = 0.0, []

    def add(self, value):
        self.total += value
        self.values.append(value)


class Trainer:
    def __init__(self, training):
        self.training, self.steps, self.is_warm, self.all_time = training, 0, False, Meter()
        self.guard, self.scale = training.protect(), 1.0

    def train(self):
        for _ in self.guard(range(3)):
            self.scale = self.epoch() + sum(self.all_time.values)

    def epoch(self):
        meter = Meter()
        for _ in self.guard(range(4)):
            self.step(meter)
        return meter.total

    def step(self, meter):
        self.training.step(torch.randn(4, 3) * (self.steps + self.is_warm + self.scale))
        self.steps, self.is_warm = self.steps + 1, True
        meter.add(random.random())
        self.all_time.add(random.random())


def attributes_and_meters(training):
    Trainer(training).train()


_steps = 0


def a_global_of_another_function(training):
    def step():
        global _steps
        _steps += 1
        training.step(torch.randn(4, 3) * _steps)

    for _ in training.protect()(range(12)):
        step()


def labels_from_a_protected_average(training):
    average, x = copy.deepcopy(training.bare).eval().requires_grad_(False), torch.randn(4, 3)
    guard = training.protect(average)
    for _ in guard(range(3)):
        labels = average(x)
        for _ in guard(range(4)):
            training.step(x + labels)
            average[0].weight.lerp_(training.bare[0].weight.detach(), 0.5)


def large_temporaries_and_constants(training):
    guard, data = training.protect(), torch.randn(400_000)
    for _ in guard(range(3)):
        order = torch.randperm(len(data))
        for index in guard(range(4)):
            noisy = data[order] + torch.randn(())
            if index % 2:
                doubled = 2 * noisy
                print(doubled.sum())
            training.step(noisy[:12].view(4, 3))


@pytest.mark.parametrize(
    "script",
    [
        a_counter,
        the_best_weights,
        a_batch_that_is_fetched_ahead,
        a_list_that_is_shuffled_in_place,
        a_protected_name_that_gets_another_object,
        attributes_and_meters,
        a_global_of_another_function,
        labels_from_a_protected_average,
        large_temporaries_and_constants,
    ],
)
def test_it_is_restored_unasked(tmp_path, script):
    assert_resumes_exactly(script, tmp_path, 4, 6, 10, workers=2)
    assert "a fault would set" not in log_of(tmp_path)


def test_code_below_a_finished_loop_finds_its_variables(tmp_path):
    def script(training):
        guard = training.protect()
        for epoch in guard(range(2)):  # noqa: B007
            for _ in guard(range(2)):
                loss = torch.rand(())
                training.step()
        return epoch, loss.item()

    run(script, tmp_path)
    assert assert_resumes_exactly(script, tmp_path) == 0


def a_large_tensor(training):
    guard, scores = training.protect(), torch.zeros(400_000)
    for index in guard(range(12)):
        scores[index + 1] = 1
        training.step(torch.randn(4, 3) * scores.sum())
        scores[0] += 1


class OwnModel(torch.nn.Sequential):
    pass


def a_model_that_changes_late(training):
    guard, average = training.protect(), OwnModel(*copy.deepcopy(training.bare))
    for index in guard(range(12)):
        training.step()
        if index > 4:
            average[0].weight.data.add_(1)


def a_teacher_that_is_copied_above_the_inner_loop(training):
    guard = training.protect()
    for _ in guard(range(3)):
        teacher = copy.deepcopy(training.bare)
        for _ in guard(range(5)):
            training.step(torch.randn(4, 3) + teacher(torch.ones(3)).detach())


def a_flag_that_a_signal_may_have_set(training):
    def ask_to_stop(*_):
        nonlocal stops
        stops = True

    guard, stops = training.protect(), False
    signal.signal(signal.SIGUSR1, ask_to_stop)
    for index in guard(range(12)):
        training.step()
        if index == 5:
            signal.raise_signal(signal.SIGUSR1)
    return stops


@pytest.mark.parametrize(
    ("script", "name", "is_known_before"),
    [
        (a_large_tensor, "scores", True),
        (a_model_that_changes_late, "average", True),
        (a_flag_that_a_signal_may_have_set, "stops", True),
        (a_teacher_that_is_copied_above_the_inner_loop, "teacher", False),
    ],
)
def test_what_a_resume_has_lost_is_admitted(tmp_path, script, name, is_known_before):
    interrupt(script, tmp_path, 8)
    assert (f"a fault would set {name} back" in log_of(tmp_path)) == is_known_before
    assert "may differ" not in log_of(tmp_path)
    run(script, tmp_path)
    assert f"may differ from an undisturbed run's: the resume at step 8 could not restore {name}." in log_of(tmp_path)
