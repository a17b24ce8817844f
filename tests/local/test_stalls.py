"""Ranks that are all stuck inside a step are reported long before hangTimeoutSeconds, and no others are."""

import pytest

from support.local import write_script
from support.trainee import SCRIPTS
from support.waiting import wait_for

STALLING = SCRIPTS / "stalling.py"
# The quick rule's limit is then 5 s, and the hang rule's lies beyond a test's patience.
POLICY = {"hangTimeoutSeconds": 100}
RESTARTS = {**POLICY, "restartOnStall": True}
FRAMEWORKS = {
    "Trainer": """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": loss_of(super().forward(x))}
        arguments = TrainingArguments("trainer", use_cpu=True, max_steps=40, save_strategy="no", report_to="none")
        Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 1000).train()
    """,
    "Lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, x):
                return loss_of(self.layer(x))
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)
        trainer = lightning.Trainer(max_steps=40, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 1)))
    """,
}
STUCK_FORWARD = """
        import itertools, os, time, torch
        def loss_of(output, calls=itertools.count()):
            if next(calls) == 20 and (os.environ["RANK"], os.environ["DDPJOB_ATTEMPT"]) == ("1", "1"):
                time.sleep(1000)
            return output.square().mean()
"""


@pytest.mark.parametrize("places", ["stuck", pytest.param("gradients stuck", marks=pytest.mark.soak)])
def test_a_protected_script_is_restarted_when_stuck_but_not_while_one_node_evaluates(start, places):
    run = start(script=STALLING, args=["protect", *places.split()], nodes=2, failurePolicy=RESTARTS)
    status = run.succeeds()
    failure = status["lastFailure"]
    assert (status["restarts"], failure["reason"], failure["rank"]) == (1, "Hung", 1)
    assert "wait_for_a_dead_device" in failure["message"]
    assert "no progress for 100 s" not in failure["message"]


@pytest.mark.soak
def test_a_watched_script_that_is_stuck_is_reported_with_its_stacks_and_runs_on(start, tmp_path):
    run = start(script=STALLING, args=["stuck"], workersPerNode=2, failurePolicy=POLICY)
    wait_for(lambda: "Stalled: no progress for 5 s: rank 1 is stuck" in run.printed, run.describe)
    stacks = [(run.output / f"stacks/attempt-1/rank-{rank}.txt").read_text() for rank in (0, 1)]
    assert ["wait_for_a_dead_device" in stack for stack in stacks] == [False, True]
    (tmp_path / "go").touch()
    assert run.succeeds()["restarts"] == 0


@pytest.mark.soak
@pytest.mark.parametrize("arguments", ["protect first", "protect busy", "protect data", "first", "gradients"])
def test_a_rank_that_may_be_slow_is_no_stall(start, arguments):
    run = start(script=STALLING, args=arguments.split(), workersPerNode=2, failurePolicy=RESTARTS)
    assert (run.succeeds()["restarts"], (run.output / "stacks").exists()) == (0, False)


@pytest.mark.soak
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_step_includes_its_forward_pass(start, tmp_path, framework):
    script = write_script(tmp_path, STUCK_FORWARD + FRAMEWORKS[framework])
    status = start(script=script, workersPerNode=2, failurePolicy=RESTARTS).succeeds()
    assert (status["restarts"], status["protection"], status["lastFailure"]["rank"]) == (1, "Exact", 1)
    assert "no progress for 100 s" not in status["lastFailure"]["message"]
