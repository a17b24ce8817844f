"""Whose choice a run's id is, and that no patch gets in a script's way."""

import types

import pytest

from ddpjob.trackers.own import patches
from ddpjob.trackers.own.memory import FOLDER


def attempt_in(output_dir):
    """A `wandb.init` that returns what it was given."""

    def init(id=None, name=None, resume=None, fork_from=None, settings=None):
        return types.SimpleNamespace(id=id, resume=resume)

    wandb = types.ModuleType("wandb")
    wandb.init = init
    output_dir.mkdir(exist_ok=True)
    patches.install(str(output_dir), 0, lambda name, patch: patch(wandb) if name == "wandb" else None)
    return wandb.init


def test_jobs_share_a_run_only_through_their_output_folder(tmp_path):
    first, other, resumed = (attempt_in(tmp_path / name)().id for name in "aba")
    assert first == resumed != other


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        *((options, None) for options in ({"resume": False}, {"resume": "auto"}, {"fork_from": "a?_step=1"})),
        ({"settings": {"run_id": "mine"}}, None),
        ({"settings": types.SimpleNamespace(resume="must")}, None),
        *(({}, variable) for variable in ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME")),
    ],
)
def test_a_run_that_the_user_or_a_sweep_has_chosen_is_left_alone(tmp_path, monkeypatch, options, variable):
    if variable:
        monkeypatch.setenv(variable, "never")
    run = attempt_in(tmp_path)(**options)
    assert (run.id, run.resume) == (None, options.get("resume"))


@pytest.mark.parametrize("text", ["", "[1]", '{"wandb runs": [3]}'])
def test_a_damaged_memory_begins_anew(tmp_path, text):
    (tmp_path / FOLDER).mkdir()
    (tmp_path / FOLDER / "rank-0.json").write_text(text)
    assert attempt_in(tmp_path)().id == attempt_in(tmp_path)().id


def test_a_memory_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / FOLDER).touch()
    assert attempt_in(tmp_path)().id


def test_a_release_with_other_internals_is_left_alone(tmp_path):
    module = types.ModuleType("other")
    module.init = module.default_logdir = lambda something_else: None
    module.CSVLogger = type("CSVLogger", (), {})
    before = dict(vars(module)), dict(vars(module.CSVLogger))
    patches.install(str(tmp_path), 0, lambda _, patch: patch(module))
    assert (vars(module), dict(vars(module.CSVLogger))) == before
