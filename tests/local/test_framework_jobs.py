"""Unchanged Trainer and Lightning scripts under a real `ddpjob run`, against the same under plain torchrun."""

import os
import re
import signal

import pytest

from support.frameworks import FRAMEWORKS, HARNESS, OFFLINE, assert_same, results_in
from support.local import ROOT, write_script
from support.protected import torchrun


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["with_trainer", pytest.param("with_lightning", marks=pytest.mark.soak)])
@pytest.mark.soak
def test_a_planned_stop_repeats_no_step_and_a_hang_is_cured(start, tmp_path, name):
    script, environment = FRAMEWORKS / f"{name}.py", {**OFFLINE, "EPOCHS": "12"}
    kills = ["--kill=-1,,0", "--kill=1,forward,11", "--hang"]
    arguments = [*kills, "--pace", "0.5", script]
    run = start(script=HARNESS, args=arguments, nodes=2, failurePolicy={"hangTimeoutSeconds": 10}, env=environment)
    run.trains(seconds=240)
    os.kill(run.agent(0), signal.SIGTERM)
    run.trains(after_attempt=1, seconds=240)
    run.hurry()
    status = run.ends(0, seconds=300)
    before_the_hang = [each.step for each in run.steps() if each.attempt < 3]
    assert before_the_hang == list(range(1, len(before_the_hang) + 1))
    assert (status["attempt"], status["lastFailure"]["reason"], status["lastFailure"]["rank"]) == (3, "Hung", 1)
    assert (status["protection"], status["progress"]["step"]) == ("Exact", run.steps()[-1].step)
    assert status["progress"]["metrics"] and status["goodput"]
    torchrun(tmp_path / "plain", script, **environment)
    assert_same(results_in(run.output), results_in(tmp_path / "plain"))


def test_slow_code_around_the_steps_is_no_hang_and_an_unknown_set_up_is_only_watched(start, tmp_path):
    script = """
        import sys, time, torch
        from transformers import Trainer, TrainerCallback, TrainingArguments

        class Line(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        class Slow(TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                time.sleep(pause * (state.global_step == 2))

        is_unknown = "unknown" in sys.argv
        pause, rows = 0 if is_unknown else 6, [{"x": [1.0], "labels": [2.0]}] * 8
        options = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "auto_find_batch_size": is_unknown}
        arguments = TrainingArguments("trainer", report_to="none", **options)
        Trainer(Line(1, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Slow()]).train()
        time.sleep(pause)
    """
    options = {"script": write_script(tmp_path, script), "env": OFFLINE}
    slow = start(**options, failurePolicy={"hangTimeoutSeconds": 4})
    unknown = start(**options, args=["unknown"], output="unknown")
    status = slow.succeeds()
    assert (status["attempt"], status["protection"]) == (1, "Exact")
    status = unknown.succeeds()
    assert (status["protection"], status["progress"]["step"]) == ("Watched", 4)
    assert "since ddpjob cannot protect Trainer with auto_find_batch_size" in status["protectionReason"]


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_distilgpt2_with_lora_gets_the_same_adapter_through_three_kills(start, tmp_path):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"distilgpt2 cannot be downloaded: {error}")
    command = [ROOT / "examples/lora/train.py", ROOT / "LICENSE", "--steps", "12", "--tokens", "16"]
    kills = ["--kill=1,step,4", "--kill=0,step,4", "--kill=1,step,4"]
    # A snapshot comes by the clock, and a commit by the step.
    run = start(script=HARNESS, args=[*kills, *command], workersPerNode=2, checkpoint={"everySteps": 2}, env=OFFLINE)
    status = run.ends(0, seconds=600)
    assert (status["restarts"], status["protection"]) == (3, "Exact")
    assert len(re.findall("resuming at step", run.printed)) == 3
    torchrun(tmp_path / "plain", *command, **OFFLINE)
    adapter, plain = (folder / "adapter/adapter_model.safetensors" for folder in (tmp_path, tmp_path / "plain"))
    assert adapter.read_bytes() == plain.read_bytes()
    checkpoint = run.output / status["lastCheckpoint"]["path"]
    assert sum(each.stat().st_size for each in checkpoint.iterdir()) < 4 * adapter.stat().st_size
