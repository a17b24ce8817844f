import os
import re
import signal
import subprocess

import pytest
import torch

import ddpjob
from support.local import COMMAND, ROOT
from support.waiting import wait_for


def test_the_classifier_learns_and_exports_its_best_checkpoint(start):
    run = start(ROOT / "examples/classifier.yaml")
    status = run.succeeds()
    log = (run.output / "train.log").read_text()
    accuracies = [float(each) for each in re.findall(r"epoch \d+: accuracy (\S+),", log)]
    assert len(accuracies) == 8
    assert float(re.search(r"best accuracy (\S+),", log)[1]) == max(accuracies) > 0.9
    assert status["progress"]["metrics"]["accuracy"] == pytest.approx(accuracies[-1], abs=1e-4)
    assert log.splitlines()[-1] in run.printed
    exported, best = (ddpjob.load_weights(run.output / path) for path in ("classifier.safetensors", "checkpoints/best"))
    torch.testing.assert_close(exported, best, atol=0, rtol=0)


@pytest.mark.timeout(900)
@pytest.mark.soak
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_distilgpt2_is_fine_tuned_through_a_kill(start, tmp_path, strategy):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, sentence = "distilbert/distilgpt2", "A fault costs seconds and never changes the result. "
    try:
        before, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} cannot be downloaded: {error}")
    (tmp_path / "text.txt").write_text(sentence * 40, encoding="utf-8-sig")
    arguments = ["text.txt", "--steps", "4", "--tokens", "16", "--batch-size", "1", "--strategy", strategy]
    # A mere snapshot would not wait for slots of this size, and a commit does.
    spec = {"workersPerNode": 2, "checkpoint": {"everySteps": 2}}
    run = start(module="ddpjob.examples.finetune_gpt2", args=arguments, env={"HF_HUB_OFFLINE": "1"}, **spec)
    wait_for(lambda: "step 3: loss" in run.printed, run.describe, seconds=300)
    os.kill(next(pid for pid, process in run.processes().items() if process == "ddpjob-rank1"), signal.SIGKILL)
    status = run.succeeds()
    assert (status["restarts"], status["progress"]["step"]) == (1, 4)
    snapshot = "sharded snapshot" if strategy == "fsdp" else "snapshot"
    assert re.search(rf"resuming at step [23] from the {snapshot}", run.printed)

    after = AutoModelForCausalLM.from_pretrained(run.output / "model")
    assert torch.equal(after.lm_head.weight, after.transformer.wte.weight)
    tokens = tokenizer(sentence, return_tensors="pt")["input_ids"]
    assert after(tokens, labels=tokens).loss < 0.8 * before(tokens, labels=tokens).loss

    subprocess.run([*COMMAND, "export", run.output, tmp_path / "exported"], check=True)
    exported, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(exported.state_dict(), after.state_dict(), atol=0, rtol=0)


def test_the_own_loop_example_learns_and_is_exact(start):
    run = start("--workers-per-node", 2, "-m", "ddpjob.examples.own_loop")
    status = run.succeeds()
    assert (status["protection"], status["progress"]["step"], status["lastCheckpoint"]["step"]) == ("Exact", 500, 500)
    torch.testing.assert_close(run.weights()["weight"], torch.tensor([[2.0, -3.5]]), atol=0.02, rtol=0)
    torch.testing.assert_close(ddpjob.load_weights(run.output), run.weights(), atol=0, rtol=0)
