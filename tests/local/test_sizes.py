"""At any size a run sees the same samples in the same steps, and reaches the weights of a plain loop."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ddpjob
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

LENGTH, GLOBAL_BATCH, EPOCHS = 53, 13, 3
X = torch.randn(LENGTH, 3, generator=torch.Generator().manual_seed(1))
DATA = TensorDataset(torch.arange(LENGTH), X, X.sum(dim=1, keepdim=True).sin())


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[index] for index in torch.randperm(LENGTH).tolist())


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_loop(steps):
    model, optimizer, scheduler = parts()
    for indices in steps:
        _, x, y = DATA[indices]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def training(folder, stream=False, die_at=None, clear="optimizer, last", batch_size=3):
    def train():
        run = ddpjob.init(output_dir=folder)
        loader = DataLoader(Stream(), batch_size) if stream else DataLoader(DATA, batch_size, shuffle=True)
        model, optimizer, scheduler, loader = run.prepare(*parts(), loader, global_batch_size=GLOBAL_BATCH)
        seen = {}
        for _ in run.epochs(EPOCHS):
            for indices, x, y in loader:
                if run.step == die_at:
                    wait_for_checkpoint(run)
                    die()
                if clear != "optimizer, last":
                    (model if clear == "model, first" else optimizer).zero_grad()
                run.backward(nn.functional.mse_loss(model(x), y))
                run.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                if clear == "optimizer, last":
                    optimizer.zero_grad()
                if run.step + 1 == die_at:
                    run.save()
                assert len(x) <= batch_size
                seen.setdefault(run.step, set()).update(indices.tolist())
        return seen, run.unwrap(model).state_dict()

    return train


def wait_for_checkpoint(run):
    wait_for(lambda: list(run.output_dir.glob(f"checkpoints/step-{run.step}-*")), "the checkpoint")


def steps_of(results):
    return {step: sorted(set().union(*(seen[step] for seen, _ in results))) for step in results[0][0]}


@pytest.fixture(scope="module", params=[False, True], ids=["indexed", "stream"])
def reference(request, tmp_path_factory):
    steps = steps_of(on_workers(1, training(tmp_path_factory.mktemp("one"), request.param, batch_size=GLOBAL_BATCH)))
    epochs = [sorted(index for step in range(first, first + 5) for index in steps[step]) for first in (0, 5, 10)]
    assert epochs == [list(range(LENGTH))] * EPOCHS
    assert steps[0] != steps[5], "each epoch has its own order"
    return request.param, steps, plain_loop(steps.values())


@pytest.mark.parametrize(("workers", "clear"), [(1, "optimizer, first"), (2, "model, first"), (3, "optimizer, last")])
def test_any_size_agrees_with_a_plain_loop(tmp_path, reference, workers, clear):
    stream, steps, weights = reference
    results = on_workers(workers, training(tmp_path, stream, clear=clear))
    assert steps_of(results) == steps
    for _, learnt in results:
        torch.testing.assert_close(learnt, weights, atol=1e-5, rtol=0)


def test_a_run_resized_from_3_to_1_to_2_agrees_with_a_plain_loop(tmp_path, reference):
    stream, steps, weights = reference
    for workers, step in ((3, 5), (1, 7)):
        with pytest.raises(Killed):
            on_workers(workers, training(tmp_path, stream, die_at=step))
    results = on_workers(2, training(tmp_path, stream))
    assert steps_of(results) == {step: steps[step] for step in range(7, 15)}
    torch.testing.assert_close(results[0][1], weights, atol=1e-5, rtol=0)


def test_a_bare_backward_weights_an_uneven_last_batch_too(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model, optimizer, scheduler, loader = run.prepare(*parts(), DataLoader(DATA, 17))
        for _, x, y in run.steps(loader, 5):
            nn.functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return run.unwrap(model).state_dict()

    steps = ([list(range(51)), [51, 52]] * 3)[:5]
    torch.testing.assert_close(on_workers(3, train)[0], plain_loop(steps), atol=1e-5, rtol=0)


def test_the_default_global_batch_is_that_of_the_first_start(tmp_path):
    def train(epochs):
        run = ddpjob.init(output_dir=tmp_path)
        model, optimizer, _, loader = run.prepare(*parts(), DataLoader(DATA, 4))
        marks = []
        for _ in run.epochs(epochs):
            for _, x, _ in loader:
                run.backward(model(x).mean())
                optimizer.step()
                marks.append((run.stepped, run.every(2)))
        return len(loader), run.step, marks

    assert on_workers(3, lambda: train(1))[0][:2] == (5, 5)
    length, step, marks = on_workers(1, lambda: train(2))[0]
    assert (length, step) == (5, 10)
    assert marks[:6] == [(False, False), (False, False), (True, True), (False, False), (False, False), (True, False)]


@pytest.mark.parametrize("stream", [False, True], ids=["indexed", "stream"])
def test_evaluation_gives_the_same_score_at_every_size(tmp_path, stream):
    def evaluate():
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(Stream() if stream else DATA, 30), train=False)
        model = run.prepare(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
        model(X[: 5 + run.rank] if run.rank else X)  # each rank now has other statistics
        model.eval()
        batches = [(indices, model(x).sum(dim=1)) for indices, x, _ in loader] or [(torch.empty(0), torch.empty(0))]
        indices, outputs = (run.gather(torch.cat(column)) for column in zip(*batches, strict=True))
        assert run.gather(f"rank {run.rank}") == [f"rank {rank}" for rank in range(run.world_size)]
        return indices.tolist(), outputs.tolist()

    alone = on_workers(1, evaluate)[0]
    assert sorted(alone[0]) == list(range(LENGTH))
    assert on_workers(2, evaluate) == [alone] * 2
    assert on_workers(3, evaluate) == [alone] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            "bare",
            r"may shrink to 1 worker\(s\).* a bare loss.backward\(\) cannot accumulate.*run.backward.*accumulate=False",
        ),
        ("second", "a second optimizer cannot accumulate"),
        ("unprepared", "the optimizer Adam, which was not prepared, cannot accumulate"),
    ],
)
def test_what_cannot_accumulate_is_refused_at_the_first_step_of_an_elastic_job(tmp_path, mistake, message):
    def train(**options):
        run = ddpjob.init(output_dir=tmp_path)
        model, optimizer, _, loader = run.prepare(*parts(), DataLoader(DATA, 4), **options)
        other = torch.optim.Adam(model.parameters())
        run.prepare(other if mistake == "second" else None)
        for _, x, _ in run.steps(loader, 1):
            torch.Tensor.backward(model(x).mean()) if mistake == "bare" else run.backward(model(x).mean())
            optimizer.step()
            other.step() if mistake != "bare" else None
        return run.step

    elastic = {"LOCAL_WORLD_SIZE": 1, "DDPJOB_FULL_NODES": 2, "DDPJOB_MIN_NODES": 1}
    with pytest.raises(ddpjob.Error, match=message):
        on_workers(2, train, **elastic)
    assert on_workers(2, lambda: train(accumulate=False), **elastic) == [1, 1]


def test_gradients_cleared_behind_our_back_are_noticed(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model, _, _, loader = run.prepare(*parts(), DataLoader(DATA, 4), global_batch_size=8)
        for _, x, _ in run.steps(loader, 1):
            run.unwrap(model).zero_grad()
            run.backward(model(x).mean())

    with pytest.raises(ddpjob.Error, match="gradients were changed between two micro-batches"):
        on_workers(1, train)


@pytest.mark.parametrize(
    ("workers", "nodes", "broadcast_buffers"), [(3, 1, True), (4, 2, True), (3, 1, False)], ids=["3", "2x2", "own"]
)
def test_three_or_more_workers_with_batch_norm_resume_to_the_same_bits(tmp_path, workers, nodes, broadcast_buffers):
    def train(folder, die_at=None):
        run = ddpjob.init(output_dir=tmp_path / folder, checkpoint_every_steps=1)
        model = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loader = DataLoader(DATA, 4, shuffle=True, drop_last=True)
        model, optimizer, loader = run.prepare(
            model, optimizer, loader, ddp_kwargs={"broadcast_buffers": broadcast_buffers}
        )
        first_step = run.step
        for _, x, y in run.steps(loader, 10):
            if run.step == die_at:
                wait_for_checkpoint(run)
                die()
            run.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        return first_step, run.unwrap(model).state_dict()

    layout = {"LOCAL_WORLD_SIZE": workers // nodes}
    unbroken = on_workers(workers, lambda: train("unbroken"), **layout)
    for step in (1, 5):
        with pytest.raises(Killed):
            on_workers(workers, lambda step=step: train("broken", step), **layout)
    for (first_step, resumed), (_, expected) in zip(
        on_workers(workers, lambda: train("broken"), **layout), unbroken, strict=True
    ):
        assert first_step == 5
        assert_same_bits(resumed, expected)


def test_a_run_at_another_size_no_longer_says_that_it_is_exact(start):
    example = ("-m", "ddpjob.examples.linear_regression", "--epochs")
    assert start("--workers-per-node", 2, *example, 1).succeeds()["protection"] == "Exact"
    status = start(*example, 2).succeeds()
    assert (status["protection"], "began with 2 worker(s)" in status["protectionReason"]) == ("Watched", True)
