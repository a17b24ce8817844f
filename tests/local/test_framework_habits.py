"""Less common habits of a framework's script end in the plain script's bits, or the job says that they may not."""

import importlib
import textwrap

import pytest

from support.frameworks import Attempts, assert_same, assert_survives, results_in
from support.local import write_script

SCRIPT = """
import copy, os, pickle, numpy, torch, lightning.pytorch as pl
from torch.nn.utils import prune

class Model(pl.LightningModule):
    kind = torch.optim.Adam

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

torch.manual_seed(0)
{habit}
model, workers = Model(), int(os.environ["WORLD_SIZE"])
quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer = pl.Trainer(max_epochs=4, accelerator="cpu", devices=workers, **quiet)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4 * workers, 4)))
torch.save(model.state_dict(), "rank-" + os.environ["RANK"] + ".pt")
"""
KILL = "0,step,11"

EXACT = {
    "copies of the trainer": """
        class Model(Model):
            def on_train_epoch_end(self):
                pickle.loads(pickle.dumps(self.trainer.callbacks))
                copy.deepcopy(self.trainer)
    """,
    "an optimizer around another": """
        class Wrapping(torch.optim.Optimizer):
            def __init__(self, parameters, lr):
                super().__init__(parameters, {"lr": lr})
                self.inner, self.count = torch.optim.Adam(self.param_groups), 0
                self.param_groups = self.inner.param_groups

            def step(self, closure):
                self.count += 1
                self.param_groups[0]["eps"] = 1 / self.count
                return self.inner.step(closure)

        Model.kind = Wrapping
    """,
    "a loss function outside the model": """
        criterion = torch.nn.HuberLoss(delta=0.1)

        class Model(Model):
            def training_step(self, batch, index):
                criterion.delta *= 0.9
                return criterion(self.layer(batch), batch[:, :1])
    """,
    "a dict by parameter": """
        class Model(Model):
            def on_train_start(self):
                self.anchors = {each: each.detach().clone() for each in self.parameters()}

            def training_step(self, batch, index):
                anchor = self.anchors[self.layer.weight].mul_(0.9)
                return super().training_step(batch, index) + (self.layer.weight * anchor).sum()
    """,
    "one cell of a table": """
        by_example, by_class = numpy.zeros(5000), dict.fromkeys(range(200), 0)

        class Model(Model):
            def training_step(self, batch, index):
                by_example[1] += 1
                by_class[100] += 1
                return super().training_step(batch, index) * by_example[1] * by_class[100]
    """,
}
LAZY = """
    class Model(Model):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.LazyLinear(1)
"""
PRUNING = """
    class Model(Model):
        def on_train_epoch_end(self):
            prune.l1_unstructured(self.layer, "weight", int(self.current_epoch == 0))
"""
SHARED_OUT = """
    class Sharing(torch.optim.SGD):
        def step(self, closure):
            closure()
            for rank, each in enumerate(self.param_groups[0]["params"]):
                if rank == int(os.environ["RANK"]):
                    momentum = self.state[each].setdefault("momentum_buffer", torch.zeros_like(each))
                    each.data -= 0.01 * momentum.mul_(0.9).add_(each.grad)
                torch.distributed.broadcast(each.data, rank)

    Model.kind = Sharing
"""


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Once, and not in each forked worker."""
    importlib.import_module("lightning.pytorch")


def script_with(folder, habit):
    return folder / write_script(folder, SCRIPT.format(habit=textwrap.dedent(habit)))


@pytest.mark.parametrize("habit", EXACT)
def test_a_kill_changes_nothing(tmp_path, habit):
    assert_survives(tmp_path, script_with(tmp_path, EXACT[habit]), kills=[KILL], workers=1)


@pytest.mark.parametrize(
    ("habit", "reason"), [(LAZY, "lazy module"), (PRUNING, "layer.weight")], ids=["lazy", "pruned"]
)
def test_a_model_that_changes_its_tensors_repeats_steps_and_says_so(tmp_path, habit, reason):
    script = script_with(tmp_path, habit)
    job, plain = Attempts(tmp_path / "job", script), Attempts(tmp_path / "plain", script, is_protected=False)
    plain.run(workers=1)
    job.is_killed(KILL, workers=1)
    assert reason in job.run(workers=1)[0]
    assert_same(results_in(job.output, 1), results_in(plain.output, 1))


def test_optimizer_state_that_is_shared_out_among_the_ranks_is_kept_for_each(tmp_path):
    script = script_with(tmp_path, SHARED_OUT)
    job, plain = Attempts(tmp_path / "job", script), Attempts(tmp_path / "plain", script, is_protected=False)
    plain.run()
    job.is_killed(KILL)
    assert job.run() == [None, None]
    assert "resuming at step" in job.log()
    assert_same(results_in(job.output), results_in(plain.output))
