import json
import math
import os
import signal

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob
from support.waiting import wait_for
from support.workers import on_one_worker, on_workers


@pytest.mark.soak
def test_the_autoencoder_learns_through_a_killed_process_and_a_killed_worker(start):
    def children():
        ranks = [pid for pid, name in run.processes().items() if name == "ddpjob-rank0"]
        return sorted(ranks) if len(ranks) == 5 and run.status.get("progress", {}).get("step") else None

    run = start("-m", "ddpjob.examples.hogwild_lstm", "--epochs", 8)
    first = wait_for(children, run.describe)
    for pid in first[1:]:  # so that the job cannot end before its faults
        os.kill(pid, signal.SIGSTOP if pid != first[-1] else signal.SIGKILL)
    wait_for(lambda: run.status["progress"]["metrics"].get("hogwild_restarts") == 1, run.describe)
    assert "was killed by signal 9 at its step" in run.printed
    os.kill(first[0], signal.SIGKILL)
    status = run.succeeds()
    assert (status["restarts"], status["progress"]["step"], status["lastCheckpoint"]["step"]) == (1, 800, 800)
    assert "from the snapshot" in run.printed
    assert status["progress"]["metrics"]["unexplained"] < 0.05


def test_each_process_has_its_own_seed_rows_threads_and_optimizer_and_is_not_run_again_once_done(tmp_path):
    def job():
        torch.set_num_threads(6)
        torch.ones(10**6).sum()  # OpenMP's threads now exist, and a fork has none of them
        run, model = ddpjob.init(output_dir=tmp_path), nn.Linear(1, 1)

        def train(model, index):
            rows = TensorDataset(torch.arange(53.0).unsqueeze(1))
            optimizer, loader = run.prepare(torch.optim.Adam(model.parameters()), DataLoader(rows, 5, shuffle=True))
            seen = {"drawn": torch.rand(1).item(), "threads": torch.get_num_threads(), "rank": run.rank, "rows": []}
            torch.ones(10**6).sum()
            for epoch in run.epochs(2):
                for (x,) in loader:
                    run.backward(model(x).mean())
                    optimizer.step()
                    seen["rows"] += [(epoch, row) for row in x.flatten().tolist()]
            seen["updates"] = int(optimizer.state[model.bias]["step"])
            (tmp_path / f"{index}.json").write_text(json.dumps(seen))

        before = model.bias.item()
        run.hogwild(train, model, processes=3)
        return run.step, before - model.bias.item()

    steps, moved = on_one_worker(job)
    seen = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(3)]
    assert sorted(tuple(row) for each in seen for row in each["rows"]) == [(e, r) for e in (0, 1) for r in range(53)]
    assert [(each["rank"], each["threads"], each["updates"]) for each in seen] == [(rank, 2, 8) for rank in range(3)]
    assert (len({each["drawn"] for each in seen}), steps) == (3, 24)
    assert moved > 0.016  # further than two processes' 8 steps of 0.001 could take it

    (tmp_path / "0.json").unlink()
    assert on_one_worker(job) == (24, pytest.approx(moved))
    assert not (tmp_path / "0.json").exists()


def test_a_restarted_process_has_its_optimizer_and_its_place_again(tmp_path, monkeypatch):
    monkeypatch.setattr("ddpjob.frontends.hogwild.seat_session._SNAPSHOT_SHARE", math.inf)  # before every step

    def job():
        run, model = ddpjob.init(output_dir=tmp_path), nn.Linear(1, 1)

        def train(model, index):
            optimizer, loader = run.prepare(torch.optim.Adam(model.parameters()), DataLoader(torch.arange(4.0)))
            began_at = run.step
            run.prepare(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 10)))
            for x in run.steps(loader, 10):
                if (began_at, run.step) == (0, 6):
                    raise ValueError("a bad row")
                model(x).backward()
                optimizer.step()
                with (tmp_path / "steps").open("a") as file:
                    print(began_at, int(x), int(optimizer.state[model.bias]["step"]), file=file)

        run.hogwild(train, model, processes=1)

    on_one_worker(job)
    assert (tmp_path / "steps").read_text().splitlines() == [f"{6 * (n >= 6)} {n % 4} {n + 1}" for n in range(10)]
    assert '"hogwild_restarts": 1' in (tmp_path / "metrics.jsonl").read_text()
    assert "ValueError: a bad row" in (tmp_path / "train.log").read_text()


def test_a_function_without_the_library_has_its_steps_counted_and_three_crashes_end_the_run(tmp_path):
    def job(crashes):
        run, model = ddpjob.init(output_dir=tmp_path / str(crashes)), nn.Linear(1, 1)

        def train(model, index):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(50):
                optimizer.zero_grad()
                (model(torch.ones(1)) - 3).square().sum().backward()
                optimizer.step()
            assert not (crashes and index), "always"

        run.hogwild(train, model, processes=2)
        return run.step, model(torch.ones(1)).item()

    assert on_one_worker(lambda: job(False)) == (100, pytest.approx(3, abs=0.01))
    with pytest.raises(AssertionError, match="Hogwild process 1 died 3 times in a row: AssertionError: always"):
        on_one_worker(lambda: job(True))


@pytest.mark.parametrize(
    ("workers", "environment", "device", "message"),
    [
        (2, {"LOCAL_WORLD_SIZE": 1}, "cpu", "share one machine's memory, and this job has several nodes"),
        (2, {}, "cpu", "Set workersPerNode to 1"),
        (1, {}, "meta", "needs its model in the CPU's shared memory"),
        (1, {}, "cpu", "process 0: run.gather cannot be called in a Hogwild process"),
    ],
)
def test_what_hogwild_cannot_do_is_refused_with_the_reason(tmp_path, workers, environment, device, message):
    def job():
        run = ddpjob.init(output_dir=tmp_path)
        run.hogwild(lambda model, index: run.gather(1), nn.Linear(1, 1, device=device), processes=1)

    with pytest.raises(ddpjob.Error, match=message):
        on_workers(workers, job, **environment)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.every(0), "steps is 0"),
        (lambda run: list(run.epochs(1.5)), "the number of epochs is 1.5"),
        (lambda run: [run.register("best", nn.Linear(1, 1)) for _ in range(2)], "'best' is registered already"),
    ],
)
def test_a_hogwild_process_refuses_the_mistakes_that_a_worker_does(tmp_path, mistake, message):
    def job():
        run = ddpjob.init(output_dir=tmp_path)
        run.hogwild(lambda model, index: mistake(run), nn.Linear(1, 1), processes=1)

    with pytest.raises(ddpjob.Error, match=message):
        on_one_worker(job)
