"""Scripts for Accelerate and for Trainer, which know nothing of ddpjob, train together and resume."""

import json
import os
import re
import shutil
import signal

import pytest
import torch

from support.local import ROOT
from support.waiting import wait_for


def learnt_through_a_kill(run, after):
    """What both ranks print at the end."""
    wait_for(after, run.describe, seconds=200)
    os.kill(next(pid for pid, name in run.processes().items() if name == "ddpjob-rank1"), signal.SIGKILL)
    status = run.succeeds()
    assert (status["restarts"], status["lastFailure"]["rank"]) == (1, 1)
    assert "resuming " in run.printed
    learnt = dict(re.findall(r"rank (\d) of 2 has learnt (.*)", run.printed))
    assert learnt["0"] == learnt["1"]
    return learnt["0"]


@pytest.mark.soak
def test_accelerate_trains_one_model_on_two_nodes_and_resumes(start, tmp_path):
    shutil.copytree(ROOT / "examples/accelerate", tmp_path, dirs_exist_ok=True)
    run = start("job.yaml")
    learnt = json.loads(learnt_through_a_kill(run, after=lambda: "epoch 2:" in run.printed))

    torch.manual_seed(0)
    x = torch.randn(1000, 2)
    y = x @ torch.tensor([[2.0], [-3.5]]) + 3.7 + 0.1 * torch.randn(1000, 1)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for batch in torch.arange(1000).split(20) * 10:
        torch.nn.functional.mse_loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert learnt == pytest.approx(torch.nn.utils.parameters_to_vector(model.parameters()).tolist(), abs=1e-5)
    assert "epoch 1:" not in run.printed.partition("resuming")[2]
    assert learnt == pytest.approx([2, -3.5, 3.7], abs=0.02)


@pytest.mark.parametrize(("protect", "protection"), [("auto", "Exact"), ("off", "None")])
def test_a_trainer_that_resumes_by_itself_trains_one_model_on_two_workers(start, tmp_path, protect, protection):
    from transformers import LlamaForCausalLM

    shutil.copytree(ROOT / "examples/transformers-trainer", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "job.yaml").open("a") as manifest:
        manifest.write(f'  protect: "{protect}"\n')
    run = start("job.yaml", env={"HF_HUB_OFFLINE": "1"})
    learnt_through_a_kill(run, after=(run.output / "checkpoint-50").exists)
    assert run.printed.count("'epoch': '1.25'") == 1, "the first steps were done again"
    assert (run.status["protection"], (run.output / "checkpoints").exists()) == (protection, protect == "auto")

    model = LlamaForCausalLM.from_pretrained(run.output / "model")
    counting = (torch.arange(32)[:, None] + torch.arange(8)) % 32
    assert torch.equal(model(counting[:, :-1]).logits.argmax(dim=-1), counting[:, 1:])
