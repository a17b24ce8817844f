"""An unchanged Trainer script, killed at any moment, ends in the bits that it has with no ddpjob and no fault."""

import importlib
import shutil

import pytest
import torch
import transformers

import ddpjob
from support.frameworks import FRAMEWORKS, Attempts, assert_same, assert_survives, random_kills, results_in
from support.local import write_script

SCRIPT = FRAMEWORKS / "with_trainer.py"
IS_4 = transformers.__version__.startswith("4")
SET_UPS = [
    "bar",
    "accumulation bf16 group_by_length",
    "best early_stopping",
    "lora by_epoch",
    "seq2seq best",
    "sft lora accumulation best",
    "processes by_epoch",
    "stream",
    "stream undispatched processes accumulation",
]


@pytest.fixture(scope="module", autouse=True)
def imported():
    """Once, and not in each forked worker."""
    models = ("transformers.models.gpt2.modeling_gpt2", "transformers.models.t5.modeling_t5")
    for module in ("transformers.trainer_seq2seq", "trl.trainer.sft_trainer", *models):
        importlib.import_module(module)


def edited(folder, old, new):
    assert SCRIPT.read_text().count(old) == 1
    return folder / write_script(folder, SCRIPT.read_text().replace(old, new))


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.soak("seq2seq best")
@pytest.mark.storm
def test_kills_at_random_moments_change_nothing(tmp_path, set_up):
    assert_survives(tmp_path, SCRIPT, *set_up.split(), kills=random_kills(set_up))


def test_kills_in_an_epochs_last_step_in_an_evaluation_and_in_a_save_change_nothing(tmp_path):
    kills = ["1,step,9", "0,evaluation,6", "0,save,5", "1,save,2"]
    assert_survives(tmp_path, SCRIPT, "best", "resumes_itself", kills=kills)


def test_finished_calls_are_loaded_in_place_of_training(tmp_path):
    kills = ["1,between,1", "0,step,7", "0,before the last,1", "1,step,5", "0,after,1"]
    killed = assert_survives(tmp_path, SCRIPT, "twice", "best", "keeps_all", kills=kills, EPOCHS=2)
    assert all(each.attempt < killed.count for each in killed.steps())


@pytest.mark.parametrize("workers", [1, 3])
def test_it_is_as_exact_with_one_worker_and_with_three(tmp_path, workers):
    assert_survives(tmp_path, SCRIPT, "twice", kills=["0,step,9", "0,step,16"], workers=workers)


def test_a_checkpoint_holds_the_adapter_and_not_the_frozen_weights(tmp_path):
    job = Attempts(tmp_path, SCRIPT, "lora")
    job.run()
    (frozen,) = (tmp_path / "checkpoints/_frozen").glob("*.safetensors")
    newest = tmp_path / "checkpoints/step-27-a1"
    assert (newest / "model.safetensors").stat().st_size < frozen.stat().st_size / 100
    assert_same(results_in(tmp_path)[0]["weights"], ddpjob.load_weights(tmp_path))


def test_logged_values_reach_the_metrics_file_once_each(tmp_path):
    job = Attempts(tmp_path, SCRIPT, "best")
    job.is_killed("1,step,14")
    job.run()
    logged = results_in(tmp_path)[0]["history"]
    for name in ("loss", "eval_loss"):
        wanted = [(line["step"], line[name]) for line in logged if name in line]
        assert [(line["step"], line[name]) for line in job.history() if name in line] == wanted != []


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"LEARNING_RATE", 0.01', '"LEARNING_RATE", 0.02', "learning_rate was 0.01 and is 0.02"),
        ('"n_head": 2', '"n_head": 4', "config.n_head was 2 and is 4"),
        ("texts[:54]", "texts[1:55]", "checksum of the examples"),
        ('if "lora" in uses:', 'model.lm_head.weight.data += 1\nif "lora" in uses:', "starting weights"),
    ],
)
def test_the_state_of_another_run_is_refused_and_left_as_it_is(tmp_path, old, new, named):
    Attempts(tmp_path, SCRIPT).is_killed("0,step,8", workers=1, EPOCHS=1)
    before = sorted((tmp_path / "checkpoints").iterdir())
    with pytest.raises(ddpjob.Error, match=f"{named}.*another output folder"):
        Attempts(tmp_path, edited(tmp_path, old, new)).run(workers=1, is_new_job=True, EPOCHS=1)
    assert sorted((tmp_path / "checkpoints").iterdir()) == before


def test_a_finished_run_with_other_arguments_is_kept_and_the_script_trains_anew(tmp_path):
    job, plain = Attempts(tmp_path / "job", SCRIPT), Attempts(tmp_path / "plain", SCRIPT, is_protected=False)
    job.run(EPOCHS=1)
    first = results_in(job.output)[0]["weights"]
    job.is_killed("1,step,8", is_new_job=True, EPOCHS=2)
    assert job.run(EPOCHS=2) == [None, None]
    assert "num_train_epochs was 1 and is 2" in job.log()
    plain.run(EPOCHS=2)
    assert_same(results_in(job.output), results_in(plain.output))
    assert_same(first, ddpjob.load_weights(job.output / "checkpoints/call-1"))


FOLDS = """
    import os, pathlib, sys, torch, transformers

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (torch.dropout(super().forward(x), 0.2, self.training) - labels).square().mean()}

    class Fold(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return {"x": torch.tensor([index / 16]), "labels": torch.tensor([float(fold)])}

    class TooLarge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if args.per_device_train_batch_size > 2:
                raise MemoryError

    for fold in range(3):
        if not (done := pathlib.Path(f"fold-{fold}.pt")).exists():
            for size in [4, 2] if "probes" in sys.argv else [2]:
                torch.manual_seed(0)
                options = {"per_device_train_batch_size": size, "learning_rate": 0.1, "use_cpu": True}
                arguments = transformers.TrainingArguments(f"fold-{fold}", report_to="none", **options)
                try:
                    transformers.Trainer(model := Line(1, 1), arguments, None, Fold(), callbacks=[TooLarge()]).train()
                except MemoryError:
                    continue
            torch.save(model.state_dict(), done)
            print("saved")
    torch.save([torch.load(f"fold-{fold}.pt") for fold in range(3)], "rank-0.pt")
"""


@pytest.mark.parametrize("habit", ["plain", "probes"])
def test_a_script_that_skips_its_finished_folds_gets_each_folds_own_state(tmp_path, habit):
    script = tmp_path / write_script(tmp_path, FOLDS)
    job, plain = (
        Attempts(tmp_path / "job", script, habit),
        Attempts(tmp_path / "plain", script, habit, is_protected=False),
    )
    for kill in ("0,saved,1", "0,step,20", "0,saved,1", "0,step,20"):
        job.is_killed(kill, workers=1)
    job.run(workers=1)
    plain.run(workers=1)
    assert_same(results_in(job.output, 1), results_in(plain.output, 1))
    assert sum(each.attempt == job.count for each in job.steps()) < 12


OVERWRITTEN = pytest.mark.xfail(IS_4, reason="a later train() overwrites the best checkpoint", strict=True)


@pytest.mark.parametrize(
    ("set_up", "step"),
    [
        ("twice best keeps_all", 22),  # before the second call's first checkpoint of Trainer's own
        pytest.param("twice best keeps_all", 24, marks=OVERWRITTEN),
        ("best resumes_itself", 4),
    ],
)
def test_a_job_that_goes_back_ends_in_the_same_bits(tmp_path, set_up, step):
    job = Attempts(tmp_path, SCRIPT, *set_up.split())
    job.run(workers=1, EPOCHS=1, DDPJOB_CHECKPOINT_KEEP=99)
    undisturbed = results_in(tmp_path, 1)
    back = {"workers": 1, "is_new_job": True, "EPOCHS": 1, "DDPJOB_FROM_STEP": step, "DDPJOB_CHECKPOINT_KEEP": 99}
    assert job.run(**back, DDPJOB_JOB_ID="second") == [None]
    assert f"resuming at step {step} " in job.log()
    assert_same(results_in(tmp_path, 1), undisturbed)
    if "resumes_itself" in set_up:
        with pytest.raises(ddpjob.Error, match=r"resumes from the later .*learning_rate was"):
            job.run(**back, DDPJOB_JOB_ID="third", LEARNING_RATE=0.02)


@pytest.mark.parametrize("epochs", [2, 4])
def test_the_scripts_own_checkpoint_wins_if_it_is_newer_or_the_arguments_have_changed(tmp_path, epochs):
    arguments, workers = (SCRIPT, "best", "resumes_itself"), 1 if IS_4 else 2  # 4 cannot resume on several CPU workers
    job, plain = Attempts(tmp_path / "job", *arguments), Attempts(tmp_path / "plain", *arguments, is_protected=False)
    job.is_killed("0,step,5", workers=workers, EPOCHS=2)
    Attempts(job.output, *arguments, is_protected=False).is_killed("0,step,13", workers=workers, EPOCHS=2)
    shutil.copytree(job.output / "trainer", plain.output / "trainer")
    for state in plain.output.glob("trainer/*/trainer_state.json"):
        state.write_text(state.read_text().replace(str(job.output), str(plain.output)))
    plain.run(workers=workers, EPOCHS=epochs)

    job.is_killed("0,step,6", workers=workers, is_new_job=True, EPOCHS=epochs)
    assert "checkpoint-10" in job.run(workers=workers, EPOCHS=epochs)[0]
    assert "So it is not loaded" in job.log()
    assert_same(results_in(job.output, workers), results_in(plain.output, workers))


def test_another_number_of_workers_carries_on_and_says_that_the_batches_differ(tmp_path):
    job = Attempts(tmp_path, SCRIPT)
    job.is_killed("0,step,14")
    assert "saved by 2 worker(s), and 1 carry on" in job.run(workers=1)[0]
    steps = [each.step for each in job.steps() if each.attempt == 2]
    assert steps == list(range(steps[0], 55)) and steps[0] > 10


def test_a_best_checkpoint_that_went_with_its_pod_fails_the_job(tmp_path):
    script = edited(
        tmp_path, '"load_best_model_at_end": True', '"load_best_model_at_end": True, "greater_is_better": True'
    )
    job = Attempts(tmp_path / "job", script, "best")
    job.is_killed("0,step,25", workers=1)
    shutil.rmtree(job.output / "trainer")
    with pytest.raises(ddpjob.Error, match=r"the best checkpoint.*is gone.*DDPJOB_OUTPUT_DIR"):
        job.run(workers=1)


@pytest.mark.skipif(IS_4, reason="it forms one group on CPUs unasked")
def test_workers_that_would_train_separate_copies_are_refused(tmp_path):
    job = Attempts(tmp_path, SCRIPT, "no_use_cpu")
    with pytest.raises(ddpjob.Error, match=r"separate copy.*use_cpu=True"):
        job.run()
    assert job.steps() == []


def test_a_second_trainer_on_the_same_model_still_trains_one_model(tmp_path):
    script = edited(tmp_path, 'vars(model).pop("_is_accelerate_prepared", None)', "pass")
    Attempts(tmp_path / "plain", SCRIPT, "twice", is_protected=False).run(EPOCHS=1)
    Attempts(tmp_path / "job", script, "twice").run(EPOCHS=1)
    assert_same(results_in(tmp_path / "job"), results_in(tmp_path / "plain"))


LATE_TEACHER = """
class Teacher(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.teacher = torch.nn.Linear(2, 2)
callbacks = [averaging := Averaging(), Teacher()]
"""
SECOND_LOADER = """
class Peeking(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.batches = iter(torch.utils.data.DataLoader(range(100)))
    def on_step_end(self, *_, **__):
        next(self.batches)
callbacks = [averaging := Averaging(), Peeking()]
"""


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("callbacks = [averaging := Averaging()]", LATE_TEACHER, "could not restore Teacher.teacher"),
        ("callbacks = [averaging := Averaging()]", SECOND_LOADER, "a DataLoader of its own across steps"),
        ("random.randrange(8)", "int(os.environ['DDPJOB_ATTEMPT'])", "another batch than before"),
    ],
)
def test_what_a_resume_cannot_get_back_is_admitted(tmp_path, old, new, reason):
    job = Attempts(tmp_path / "job", edited(tmp_path, old, new))
    job.is_killed("0,step,8", workers=1)
    assert reason in job.run(workers=1)[0]


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ("options['auto_find_batch_size'] = True", "auto_find_batch_size"),
        ("sys.modules['transformers'].__version__ = '6.0.0'", "ddpjob knows transformers 4.57 to 5.27"),
        ("loop = Trainer._inner_training_loop; Trainer._inner_training_loop = lambda *a, **k: loop(*a, **k)", "loop"),
    ],
)
def test_an_unknown_set_up_runs_untouched_and_says_why(tmp_path, capfd, new, reason):
    script = edited(tmp_path, 'if "accumulation" in uses:', f'{new}\nif "accumulation" in uses:')
    assert Attempts(tmp_path / "job", script).run(workers=1, EPOCHS=1) == ["not protected"]
    assert reason in capfd.readouterr().err
    assert not (tmp_path / "job/checkpoints").exists()


def test_an_optimizer_that_cannot_be_saved_does_not_fail_the_script(tmp_path):
    spoiling = """
class Spoiling(TrainerCallback):
    def on_step_end(self, args, state, control, optimizer, **_):
        next(iter(optimizer.state.values()))["projector"] = self
callbacks = [averaging := Averaging(), Spoiling()]
"""
    job = Attempts(tmp_path / "job", edited(tmp_path, "callbacks = [averaging := Averaging()]", spoiling))
    assert all("nothing is saved" in reason and "Spoiling" in reason for reason in job.run(EPOCHS=1))
    assert not (job.output / "checkpoints").exists()


def test_init_from_gives_the_first_call_its_weights(tmp_path):
    Attempts(tmp_path / "first", SCRIPT).run(workers=1, EPOCHS=1)
    Attempts(tmp_path / "next", SCRIPT).run(EPOCHS=1, LEARNING_RATE=0, DDPJOB_INIT_FROM=tmp_path / "first")
    first, second = (results_in(tmp_path / name, 1)[0]["weights"] for name in ("first", "next"))
    assert all(torch.equal(first[key], second[key]) for key in first)
