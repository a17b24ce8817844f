"""Unchanged `Trainer` and Lightning scripts that shard their state end in the bits of the plain ones."""

import lightning  # noqa: F401  # once, and not in every fork
import pytest
import transformers.trainer  # noqa: F401

import ddpjob
from support.frameworks import FRAMEWORKS, Attempts, assert_survives, random_kills

TRAINER, LIGHTNING = FRAMEWORKS / "with_trainer.py", FRAMEWORKS / "with_lightning.py"


@pytest.mark.parametrize(
    ("script", "set_up"),
    [
        (TRAINER, "fsdp accumulation"),
        pytest.param(TRAINER, "fsdp best", marks=pytest.mark.soak),
        pytest.param(TRAINER, "fsdp lora", marks=pytest.mark.soak),
        (TRAINER, "loaded_as_fsdp"),
        (LIGHTNING, "fsdp best"),
        pytest.param(LIGHTNING, "fsdp manual", marks=pytest.mark.soak),
        (LIGHTNING, "zero"),
    ],
    ids=lambda each: getattr(each, "stem", each),
)
@pytest.mark.soak("with_trainer-loaded_as_fsdp")
@pytest.mark.storm
def test_a_killed_script_ends_in_the_same_bits(tmp_path, script, set_up):
    killed = assert_survives(tmp_path, script, *set_up.split(), kills=random_kills(set_up))
    assert list(killed.output.glob("checkpoints/step-*/shard-1.safetensors"))


@pytest.mark.parametrize(
    "script", [TRAINER, pytest.param(LIGHTNING, marks=pytest.mark.soak)], ids=lambda each: each.stem
)
@pytest.mark.soak
def test_a_finished_call_is_loaded_in_place_of_training(tmp_path, script):
    killed = assert_survives(
        tmp_path, script, "fsdp", "twice", *["best"] * (script is LIGHTNING), kills=["0,before the last,1"]
    )
    assert "has been finished before" in killed.log()


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=lambda each: each.stem)
def test_ddp_and_fsdp_carry_on_from_each_other(tmp_path, script):
    Attempts(tmp_path, script).is_killed("1,step,7")
    sharded = Attempts(tmp_path, script, "fsdp")
    sharded.is_killed("1,step,7")
    Attempts(tmp_path, script).run()
    assert sharded.log().count("resuming at step") == 2
    assert "So it is not loaded" not in sharded.log()
    assert ddpjob.load_weights(tmp_path)
