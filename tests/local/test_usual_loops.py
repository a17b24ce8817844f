"""Loops as people really write them give the right result, or an error. Never another result in silence."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpjob
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_one_worker, on_workers

X = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))


class Net(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x).square().mean() / self.temperature

    def loss(self, x):
        return self(x)


def set_up(folder, **options):
    run, model = ddpjob.init(output_dir=folder, **options), Net(2, 1)
    return run, *run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(X, 2), global_batch_size=4)


def step(run, loss, optimizer):
    run.backward(loss)
    optimizer.step()
    optimizer.zero_grad()


def copy_of(run, model):
    return {key: value.clone() for key, value in run.unwrap(model).state_dict().items()}


def test_a_loss_that_bypasses_ddp_is_refused(tmp_path):
    def train():
        run, model, optimizer, loader = set_up(tmp_path)
        for x in run.steps(loader, 1):
            step(run, model.loss(x), optimizer)

    with pytest.raises(ddpjob.Error, match="the gradients of Net were not averaged"):
        on_workers(2, train)


def test_an_evaluation_iterator_that_is_left_open_does_not_keep_ranks_apart(tmp_path):
    def train():
        run, model, optimizer, loader = set_up(tmp_path)
        evaluation = iter(run.prepare(DataLoader(X), train=False))
        for x in run.steps(loader, 3):
            next(evaluation)
            step(run, model(x), optimizer)
        return copy_of(run, model)

    assert_same_bits(*on_workers(2, train))


def test_a_skipped_step_is_the_same_with_and_without_accumulation(tmp_path):
    def train(folder):
        run, model, optimizer, loader = set_up(tmp_path / folder)
        for x in run.steps(loader, 4):
            run.backward(model(x * (torch.nan if run.step == 1 else 1)))
            if run.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
        return copy_of(run, model)

    torch.testing.assert_close(on_one_worker(lambda: train("one")), on_workers(2, lambda: train("two"))[0])


@pytest.mark.parametrize(("workers", "precision"), [(1, "fp32"), (2, "fp16")])
def test_clipping_partial_or_scaled_gradients_is_refused(tmp_path, workers, precision):
    def train():
        run, model, optimizer, loader = set_up(tmp_path, precision=precision)
        for x in run.steps(loader, 1):
            run.backward(model(x))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    with pytest.raises(ddpjob.Error, match=r"run\.clip_grad_norm_"):
        on_workers(workers, train)


def test_the_best_checkpoint_holds_what_was_evaluated_after_breaks_and_under_a_progress_bar(tmp_path):
    def train():
        run, model, optimizer, loader = set_up(tmp_path)
        epochs, seen = run.epochs(9), {}
        for epoch in (each for each in epochs):  # as tqdm wraps it
            for index, x in enumerate(loader):
                if index == 2:
                    break
                step(run, model(x), optimizer)
            run.save(f"epoch-{epoch}")
            seen[epoch] = copy_of(run, model)
            if epoch == 1:
                break
        for epoch, weights in reversed(seen.items()):
            assert_same_bits(ddpjob.load_weights(tmp_path / f"checkpoints/epoch-{epoch}"), weights)
        run.save()

    on_workers(2, train)
    assert (tmp_path / "checkpoints/step-4-a1").exists()


def test_a_resume_does_not_save_or_export_again_between_two_loops(tmp_path):
    def train(dies):
        run, model, optimizer, loader = set_up(tmp_path, checkpoint_every_steps=1)
        for phase in range(2):
            for x in run.steps(loader, 3):
                if dies and run.step == 5:
                    wait_for(lambda: list(tmp_path.glob("checkpoints/step-5-*")), "the checkpoint")
                    die()
                step(run, model(x), optimizer)
            run.save(f"phase-{phase}")
            run.export(model, f"phase-{phase}.pt")

    with pytest.raises(Killed):
        on_one_worker(lambda: train(dies=True))
    first_phase = ddpjob.load_weights(tmp_path / "phase-0.pt")
    on_one_worker(lambda: train(dies=False))
    for path in ("phase-0.pt", "checkpoints/phase-0"):
        assert_same_bits(ddpjob.load_weights(tmp_path / path), first_phase)
    assert (tmp_path / "phase-1.pt").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_attributes_and_weights_reach_the_model_through_its_wrapper(tmp_path, workers):
    def change():
        _, model, _, _ = set_up(tmp_path)
        model.temperature = 2.0
        model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.zeros(1)})
        model.load_state_dict(model.state_dict())
        return model.in_features, model(torch.ones(1, 2)).item()

    assert on_workers(workers, change) == [(2, 2.0)] * workers


def test_a_prepared_model_can_be_copied_and_compiled(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        model, loader = run.prepare(model, torch.utils.data.DataLoader(torch.randn(40, 1), 2))
        average, compiled = copy.deepcopy(model), torch.compile(model, backend="eager")
        torch._dynamo.config.error_on_recompile = True
        for x in run.steps(loader, 5):
            run.backward(compiled(x).mean())
        return torch.equal(average.module[0].weight, model.module[0].weight)

    assert on_workers(2, train) == [True, True]
