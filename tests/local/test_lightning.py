"""An unchanged Lightning script, killed at any moment, ends in the bits that it has with no ddpjob and no fault."""

import importlib
import shutil
import signal

import pytest
import torch

import ddpjob
from support.frameworks import FRAMEWORKS, Attempts, assert_same, assert_survives, random_kills, results_in
from support.local import write_script

SCRIPT = FRAMEWORKS / "with_lightning.py"
SET_UPS = [
    "bar old_name",
    "accumulation bf16 one_cycle persistent",
    "best one_name interval early_stopping scaler",
    "manual best",
    "plateau combined",
    "stream max_steps processes",
    "reload rare_validation",
]
LAST_OPTION = 'if "accumulation" in uses:'


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Once, and not in each forked worker."""
    for module in ("lightning.pytorch", "pytorch_lightning"):
        importlib.import_module(module)


def edited(folder, old, new):
    assert SCRIPT.read_text().count(old) == 1
    return folder / write_script(folder, SCRIPT.read_text().replace(old, new))


def with_lines(folder, lines):
    return edited(folder, LAST_OPTION, f"{lines}\n{LAST_OPTION}")


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.storm
def test_kills_at_random_moments_change_nothing(tmp_path, set_up):
    assert_survives(tmp_path, SCRIPT, *set_up.split(), kills=random_kills(set_up))


def test_kills_in_an_epochs_last_step_in_an_evaluation_and_in_a_save_change_nothing(tmp_path):
    kills = ["1,step,9", "0,evaluation,4", "0,save,2"]
    killed = assert_survives(tmp_path, SCRIPT, "best", kills=kills, CKPT_PATH="last")
    assert "last.ckpt" in results_in(killed.output)[0]["checkpoints"]


def test_a_row_that_a_callback_logs_at_an_epochs_start_survives_a_kill_in_its_first_step(tmp_path):
    killed = assert_survives(tmp_path, SCRIPT, "bar", "--kill-after=checkpoints/step-18-a1", kills=["0,step,19"])
    assert "resuming at step 18 " in killed.log()


def test_a_torn_checkpoint_of_lightning_does_not_matter(tmp_path):
    arguments, options = (SCRIPT, "best"), {"workers": 1, "EPOCHS": 2, "CKPT_PATH": "last"}
    job, plain = Attempts(tmp_path / "job", *arguments), Attempts(tmp_path / "plain", *arguments, is_protected=False)
    plain.run(**options)
    job.is_killed("0,step,24", **options)
    (last,) = job.output.rglob("last.ckpt")
    last.write_bytes(last.read_bytes()[:1000])
    assert job.run(**options) == [None]
    assert_same(results_in(job.output, 1)[0]["weights"], results_in(plain.output, 1)[0]["weights"])


def test_finished_calls_are_loaded_in_place_of_training(tmp_path):
    kills = ["1,between,1", "0,step,14", "0,before the last,1", "1,step,5", "0,after,1"]
    killed = assert_survives(tmp_path, SCRIPT, "twice", "best", "one_name", kills=kills, EPOCHS=1)
    assert all(each.attempt < killed.count for each in killed.steps())


@pytest.mark.parametrize(("workers", "set_up"), [(1, "tuner persistent"), (3, "manual")])
def test_it_is_as_exact_with_one_worker_and_with_three(tmp_path, workers, set_up):
    assert_survives(tmp_path, SCRIPT, *set_up.split(), kills=["0,step,12"], workers=workers, EPOCHS=2)


def test_a_call_that_starts_from_a_checkpoint_of_another_run_is_exact(tmp_path):
    Attempts(tmp_path / "first", SCRIPT, "interval", is_protected=False).run(EPOCHS=1)
    (start,) = (tmp_path / "first").rglob("*.ckpt")
    script = edited(tmp_path, "if 0 < self.current_epoch < 20:", "if self.means:")
    assert_survives(tmp_path, script, "interval", kills=["0,step,6", "1,step,6"], CKPT_PATH=start)


def test_the_scripts_own_checkpoint_wins_if_it_is_newer(tmp_path):
    arguments = edited(tmp_path, "if 0 < self.current_epoch < 20:", "if self.means:"), "best"
    job, options = Attempts(tmp_path / "job", *arguments), {"workers": 1, "CKPT_PATH": "last"}
    job.is_killed("0,step,6", **options)
    Attempts(job.output, *arguments, is_protected=False).is_killed("0,step,40", **options)
    assert "last.ckpt" in job.run(is_new_job=True, **options)[0]
    assert "So it is not loaded" in job.log()
    assert [each.step for each in job.steps() if each.attempt == 2] == list(range(37, 55))


def test_logged_values_reach_the_metrics_file_once_each_without_a_logger(tmp_path):
    job, plain = (
        Attempts(tmp_path / "job", SCRIPT, "no_logger"),
        Attempts(tmp_path / "plain", SCRIPT, is_protected=False),
    )
    plain.run(workers=1, EPOCHS=2)
    job.is_killed("0,step,22", workers=1, EPOCHS=2)
    job.run(workers=1, EPOCHS=2)
    logged = results_in(plain.output, 1)[0]["history"]
    for name in ("loss_step", "loss_epoch", "val_loss"):
        wanted = [(line["step"] + 1, line[name]) for line in logged if name in line]
        assert [(line["step"], line[name]) for line in job.history() if name in line] == wanted != []


def test_the_state_of_another_run_is_refused_and_left_as_it_is(tmp_path):
    Attempts(tmp_path, SCRIPT).is_killed("0,step,8", workers=1, EPOCHS=1)
    before = sorted((tmp_path / "checkpoints").iterdir())
    for old, new, named in [
        ('"LEARNING_RATE", 0.01', '"LEARNING_RATE", 0.02', "hparams.rate was 0.01 and is 0.02"),
        ("weight_decay=0.01", "weight_decay=0.02", "weight_decay was 0.01 and is 0.02"),
        ("texts[:54]", "texts[:48]", "the number of examples"),
        ('"log_every_n_steps": 2', '"accumulate_grad_batches": 3', "accumulate_grad_batches was 1 and is 3"),
    ]:
        with pytest.raises(ddpjob.Error, match=f"{named}.*another output folder"):
            Attempts(tmp_path, edited(tmp_path, old, new)).run(workers=1, is_new_job=True, EPOCHS=1)
    assert sorted((tmp_path / "checkpoints").iterdir()) == before


def test_another_number_of_workers_carries_on_at_the_same_share_of_the_epoch(tmp_path):
    job = Attempts(tmp_path, SCRIPT, "default")
    job.is_killed("0,step,16", EPOCHS=2)
    assert "saved by 2 worker(s), and 1 carry on" in job.run(workers=1, EPOCHS=2)[0]
    steps = [each.step for each in job.steps() if each.attempt == 2]
    assert len(steps) == 2 * (18 - (steps[0] - 1)) and steps[0] > 10


@pytest.mark.parametrize(("per_node", "lines"), [(2, ""), (1, ""), (2, "options['strategy'] = 'ddp'")])
def test_a_default_trainer_makes_the_workers_one_group(tmp_path, per_node, lines):
    script = with_lines(tmp_path, f"{lines}\nos.environ['LOCAL_RANK'] = str(int(os.environ['RANK']) % per_node)")
    Attempts(tmp_path / "job", script, "default").run(EPOCHS=1, LOCAL_WORLD_SIZE=per_node)
    first, second = results_in(tmp_path / "job")
    assert first["place"] == [1, 9, False]
    assert torch.equal(first["weights"]["head.weight"], second["weights"]["head.weight"])


@pytest.mark.parametrize(("devices", "cause"), [(1, "separate copy"), (3, "the Trainer has devices=3")])
def test_devices_that_do_not_match_the_job_are_refused(tmp_path, devices, cause):
    job = Attempts(tmp_path / "job", with_lines(tmp_path, f"options['devices'] = {devices}"))
    with pytest.raises(ddpjob.Error, match=f"{cause}.*devices=2 and num_nodes=1"):
        job.run()
    assert job.steps() == []


NEW_OPTIMIZER = """
def replace(trainer, _):
    trainer.strategy.setup_optimizers(trainer)
callbacks.append(pl.callbacks.LambdaCallback(on_train_epoch_start=replace))
"""


@pytest.mark.parametrize(
    ("lines", "reason"),
    [("options['max_time'] = {'days': 1}", "max_time goes by the clock"), (NEW_OPTIMIZER, "replaced an optimizer")],
)
def test_what_cannot_be_exact_is_admitted(tmp_path, lines, reason):
    assert reason in Attempts(tmp_path / "job", with_lines(tmp_path, lines)).run(workers=1, EPOCHS=1)[0]


def test_a_best_checkpoint_that_went_with_its_pod_is_admitted(tmp_path):
    script = edited(tmp_path, 'self.log("val_loss", torch', 'self.log("val_loss", 9 * self.current_epoch + torch')
    job = Attempts(tmp_path / "job", script, "best")
    job.is_killed("0,step,24", workers=1, EPOCHS=2)
    (folder,) = {each.parent for each in job.output.rglob("*.ckpt")}
    shutil.rmtree(folder)
    assert "is gone" in job.run(workers=1, EPOCHS=2)[0]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("sys.modules['lightning'].__version__ = '3.0.0'", "ddpjob knows lightning 2.4 to 2.6"),
        ("callbacks.append(pl.callbacks.StochasticWeightAveraging(0.1, 5))", "StochasticWeightAveraging"),
        ("options['strategy'] = type('Mine', (pl.strategies.SingleDeviceStrategy,), {})()", "Mine"),
        ("pl.trainer.trainer._FitLoop = type('Loop', (pl.loops._FitLoop,), {})", "a loop other than its own"),
    ],
)
def test_an_unknown_set_up_runs_untouched_and_says_why(tmp_path, capfd, lines, reason):
    assert Attempts(tmp_path / "job", with_lines(tmp_path, lines)).run(workers=1, EPOCHS=1) == ["not protected"]
    assert reason in capfd.readouterr().err
    assert not (tmp_path / "job/checkpoints").exists()


def test_sigterm_is_a_fault_and_no_clean_end(tmp_path):
    lines = "callbacks.append(pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: os.kill(os.getpid(), 15)))"
    with pytest.raises(AssertionError, match=rf"^\[-{signal.SIGTERM:d}\]"):  # the workers' exit codes
        Attempts(tmp_path / "job", with_lines(tmp_path, lines)).run(workers=1)


def test_init_from_gives_the_first_call_its_weights_before_any_callback_copies_them(tmp_path):
    Attempts(tmp_path / "first", SCRIPT).run(workers=1, EPOCHS=1)
    Attempts(tmp_path / "next", SCRIPT).run(workers=1, EPOCHS=1, LEARNING_RATE=0, DDPJOB_INIT_FROM=tmp_path / "first")
    first, second = (results_in(tmp_path / name, 1)[0] for name in ("first", "next"))
    assert_same(second["average"], {key: first["weights"][key] for key in second["average"]})
