"""Reported values reach metrics.jsonl, TensorBoard and Weights & Biases, whatever happens to the workers."""

import importlib.util
import json
import math
import os
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ddpjob
from support.local import COMMAND, write_script
from support.waiting import wait_for
from support.workers import Killed, die, on_one_worker

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
ODD_NAME = 'a "b"\\{é}<i>'
SCRIPT = f"""
    import os, time, torch, ddpjob
    run = ddpjob.init(trackers=["tensorboard", "wandb"])
    model, loader = run.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(50, 1)))
    run.register("ballast", torch.nn.Embedding(16, 2**18))  # so that snapshots are rare, and a kill loses steps
    for x in run.steps(loader, 1000):
        run.backward(model(x).mean())
        run.report(loss=run.step + 1, **{{{ODD_NAME!r}: float("nan"), "up": float("inf")}})
        time.sleep(0 if (run.output_dir / "hurry").exists() else 0.05)
"""


def tensorboard_curve(output):
    reader = EventAccumulator(str(output / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return [(each.step, each.value) for each in reader.Scalars("loss")] if reader.Tags()["scalars"] else []


def wandb_curve(output):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = output.glob("wandb/offline-run-*/run-*.wandb")
    data, position, record, curve = file.read_bytes(), 7, b"", []
    while position + 7 <= len(data):  # LevelDB's log format, in which wandb keeps its records
        if (left := -position % 32768) and left < 7:
            position += left
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record, position = record + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            row = {
                (each.nested_key or [each.key])[0]: each.value_json for each in Record.FromString(record).history.item
            }
            curve += [(json.loads(row["_step"]), json.loads(row["loss"]))] if row else []
            record = b""
    return curve


def test_after_a_kill_a_stuck_tracker_and_a_lost_agent_every_curve_is_unbroken(start, tmp_path):
    def process(name):
        return next(pid for pid, known in run.processes().items() if known == name)

    def step():
        return run.status.get("progress", {}).get("step", 0)

    run = start(write_script(tmp_path, SCRIPT), env=OFFLINE)
    wait_for(lambda: (run.output / "tensorboard").exists() and tensorboard_curve(run.output), run.describe)
    url = run.printed.partition("metrics at ")[2].split()[0]
    scraped = urllib.request.urlopen(url, timeout=30).read()
    assert 'name="a \\"b\\"\\\\{é}<i>"} NaN'.encode() in scraped and b'name="up"} +Inf' in scraped

    trackers = [pid for pid in run.processes() if b"trackers.follow" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    assert len(trackers) == 2
    for pid in trackers:
        os.kill(pid, signal.SIGSTOP)
    os.kill(process("ddpjob-rank0"), signal.SIGKILL)
    killed_at = step()
    wait_for(lambda: run.status["attempt"] == 2 and step() > killed_at + 40, run.describe)
    for pid in trackers:
        os.kill(pid, signal.SIGCONT)
    wait_for(lambda: tensorboard_curve(run.output)[-1][0] > killed_at + 40, run.describe)
    os.kill(process("ddpjob-agent"), signal.SIGKILL)
    wait_for(lambda: run.status["attempt"] == 3, run.describe)
    run.hurry()

    status = run.succeeds()
    expected = [(step, step) for step in range(1, 1001)]
    assert [(row["step"], row["loss"]) for row in run.history()] == expected
    assert tensorboard_curve(run.output) == expected
    assert wandb_curve(run.output) == expected
    assert status["progress"]["metrics"] == {"loss": 1000, ODD_NAME: "nan", "up": "inf"}
    assert status["goodput"]["repeatedSeconds"] > 0
    page = subprocess.check_output([*COMMAND, "report", run.output], text=True).strip()
    assert "WorkerCrashed" in Path(page).read_text()


def test_a_tracker_that_is_unknown_or_not_installed_is_named_at_init(tmp_path, monkeypatch):
    with pytest.raises(ddpjob.Error, match=r"'mlflow' is unknown. Use 'tensorboard' or 'wandb'"):
        on_one_worker(lambda: ddpjob.init(output_dir=tmp_path, trackers="mlflow"))
    installed = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "wandb" else installed(name, *more)
    )
    with pytest.raises(ddpjob.Error, match=r"'wandb' is not installed. Install it with: pip install wandb"):
        on_one_worker(lambda: ddpjob.init(output_dir=tmp_path, trackers=["wandb"]))


def test_a_tracker_that_fails_is_one_warning_and_training_goes_on(tmp_path, capfd):
    (tmp_path / "tensorboard").touch()

    def train():
        run = ddpjob.init(output_dir=tmp_path, trackers=["tensorboard"])
        for epoch in run.epochs(3):
            run.report(epoch=epoch)
        return run.step

    assert on_one_worker(train) == 3
    assert capfd.readouterr().err.count("tensorboard fails, and is tried again while training goes on") == 1


def test_without_an_agent_reports_around_the_loop_land_on_their_steps_through_a_kill(tmp_path):
    def train(dies_at):
        run = ddpjob.init(output_dir=tmp_path, checkpoint_every_steps=1)
        loader = run.prepare(torch.utils.data.DataLoader(range(3)))
        run.report(baseline=run.step)
        for epoch in run.epochs(2):
            for _ in loader:
                if run.step == dies_at:
                    wait_for(lambda: (tmp_path / f"checkpoints/step-{dies_at}-a1").exists(), "the commit")
                    die()
                run.report(loss=run.step + 1)
            run.report(score=epoch)
        run.report(final=math.pi)

    with pytest.raises(Killed):
        on_one_worker(lambda: train(4))
    on_one_worker(lambda: train(None))
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == [
        {"step": 0, "baseline": 0},
        *({"step": step, "loss": step} for step in (1, 2)),
        {"step": 3, "loss": 3, "score": 0},
        *({"step": step, "loss": step} for step in (4, 5)),
        {"step": 6, "loss": 6, "score": 1, "final": math.pi},
    ]
