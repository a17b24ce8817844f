"""Code above the inner loop takes effect once, and a loop that the library cannot resume is refused."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import ddpjob
from support.reading import X, assert_close, assert_right, parts, plain, plain_step, train
from support.trainee import assert_same_bits


class Tally(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def change_everything(model, optimizer, scheduler, tally):
    """Returns a value that the inner loop reads."""
    scheduler.step()
    optimizer.param_groups[0]["momentum"] *= 0.8
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    for state in optimizer.state.values():
        state["momentum_buffer"].mul_(0.5)
    tally["epochs"] += 1
    return tally["epochs"] * optimizer.param_groups[0]["lr"]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("loops", "kill_at"), [(1, 6), (2, 18)])
def test_code_above_the_inner_loop_takes_effect_once(tmp_path, loops, kill_at):
    def script(training):
        run, tally = training.run, Tally(epochs=0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.8)
        loader, scheduler = run.prepare(DataLoader(X, 3), scheduler)
        run.register("tally", tally)
        for _ in range(loops):
            for _ in run.epochs(3):
                shift = change_everything(training.bare, training.optimizer, scheduler, tally)
                for x in loader:
                    training.step(x + shift)

    (model, optimizer), tally = parts(), Tally(epochs=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(3 * loops):
        shift = change_everything(model, optimizer, scheduler, tally)
        for x in X.split(6):
            plain_step(model, optimizer, x + shift)
    assert_right(script, tmp_path, model.state_dict(), kill_at)


@pytest.mark.parametrize("wrap", [iter, lambda loader: tqdm(loader, disable=True)], ids=["bare", "tqdm"])
def test_enumerate_counts_on_and_a_look_at_a_batch_is_not_the_loop(tmp_path, wrap):
    def script(training):
        loader = training.run.prepare(DataLoader(X, 6))
        for _ in training.run.epochs(2):
            first = next(iter(loader))
            training.optimizer.param_groups[0]["lr"] *= 0.5
            for index, x in enumerate(wrap(loader), 1):
                training.step(x / index + first)

    model, optimizer = parts()
    for _ in range(2):
        optimizer.param_groups[0]["lr"] *= 0.5
        for index, x in enumerate(X.split(6), 1):
            plain_step(model, optimizer, x / index + X[:6])
    assert_right(script, tmp_path, model.state_dict(), 6, workers=1)


def test_a_run_that_has_stopped_early_stays_stopped(tmp_path):
    def script(training):
        run, tally = training.run, Tally(stop=False)
        loader = run.prepare(DataLoader(X, 6))
        run.register("tally", tally)
        for _ in run.epochs(3):
            if tally["stop"]:
                break
            for x in loader:
                training.step(x)
                if run.step == 1:
                    tally["stop"] = True
                    break
            if tally["stop"]:
                break
        run.save()

    assert_same_bits(train(script, tmp_path, workers=1), train(script, tmp_path, workers=1))


def with_while(training):
    loader, done = training.run.prepare(DataLoader(X, 3)), 0
    while done < 6:
        for x in itertools.islice(loader, 6 - done):
            training.step(x)
            done += 1


def with_no_loader_and_no_loop(training):
    for _ in range(6):
        training.step(X[torch.randint(24, (4,))])


def with_an_iterator(training):
    batches = itertools.cycle(training.run.prepare(DataLoader(X, 3)))
    for _ in training.run.epochs(6):
        training.step(next(batches))


def with_the_same_draws(training):
    for _ in training.run.epochs(6):
        training.step(X[torch.randint(24, (4,))])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (with_while, r"steps outside run.epochs and run.steps.*ddpjob\.protect"),
        (with_no_loader_and_no_loop, r"steps outside run.epochs and run.steps.*ddpjob\.protect"),
        (with_an_iterator, r"an iterator that was made before it.*run\.steps"),
        (with_the_same_draws, r"all 2 ranks draw the same batches.*ddpjob\.protect"),
    ],
)
def test_a_loop_that_cannot_be_right_is_refused(tmp_path, script, message):
    with pytest.raises(ddpjob.Error, match=message):
        train(script, tmp_path)


def test_the_advice_for_a_while_loop_is_right_also_after_a_warm_up(tmp_path):
    def script(training):
        loader = training.run.prepare(DataLoader(X, 3))
        for _ in range(2):
            plain_step(training.model, training.optimizer, X)
        for x in training.run.steps(loader, 6):
            training.step(x)

    assert_right(script, tmp_path, plain([X, X, *X.split(6), *X[:12].split(6)]), 5)


def test_the_advice_for_a_loop_with_no_loader_is_right(tmp_path):
    def script(training):
        run = training.run
        for _ in run.epochs(5):
            training.step(X[torch.randint(24, (8,))][run.rank :: run.world_size])

    assert_right(script, tmp_path, train(script, tmp_path / "alone", workers=1), 3)


def test_the_whole_dataset_as_one_batch_is_no_mistake(tmp_path):
    def script(training):
        for _ in training.run.epochs(3):
            training.step(X + 0 * torch.rand(()))

    assert_close(train(script, tmp_path), plain([X] * 3))
