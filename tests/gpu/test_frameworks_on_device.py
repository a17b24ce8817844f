import pytest

from support.frameworks import FRAMEWORKS, HARNESS, OFFLINE, Attempts, assert_same, assert_survives, results_in

MODULES = {
    "with_trainer.py": ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    "with_lightning.py": ["lightning"],
}
# tests/local runs these on the CPU.
SET_UPS = [
    ("with_trainer.py", "accumulation bf16 best"),
    ("with_trainer.py", "lora by_epoch"),
    ("with_trainer.py", "fp16 processes"),
    ("with_lightning.py", "accumulation bf16 one_cycle persistent"),
    ("with_lightning.py", "best interval scaler"),
    ("with_lightning.py", "manual best"),
    ("with_lightning.py", "fsdp best"),
    # No CPU can run these as they are.
    ("with_trainer.py", "fsdp accumulation bf16 best"),
    ("with_trainer.py", "loaded_as_tp"),
]


@pytest.fixture
def launcher(on_two_ranks, import_before_forking, script):
    import_before_forking(*MODULES[script])

    def on(device):
        return lambda _, work, **rest: on_two_ranks(device, work, CUBLAS_WORKSPACE_CONFIG=":4096:8", **rest)

    return on


@pytest.mark.parametrize("script", MODULES)
def test_an_unchanged_script_resumes_to_the_bits_of_the_plain_one(tmp_path, launcher, device, script):
    arguments = ["gpu"] * (device == "cuda")
    assert_survives(tmp_path, FRAMEWORKS / script, *arguments, kills=["1,step,12"], launch=launcher(device))


@pytest.mark.parametrize(("script", "set_up"), SET_UPS)
def test_so_does_each_set_up(tmp_path, launcher, gpu, script, set_up):
    assert_survives(tmp_path, FRAMEWORKS / script, "gpu", *set_up.split(), kills=["1,step,12"], launch=launcher(gpu))


@pytest.mark.parametrize("script", MODULES)
def test_a_job_resumes_from_a_snapshot_to_the_same_bits(tmp_path, start_two_nodes, launcher, gpu, script):
    arguments = ["--kill", "1,step,14", FRAMEWORKS / script, "gpu"]
    run = start_two_nodes(gpu, script=HARNESS, args=arguments, env={**OFFLINE, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    plain = Attempts(tmp_path / "plain", FRAMEWORKS / script, "gpu", is_protected=False, launch=launcher(gpu))
    plain.run()
    status = run.succeeds()
    assert (status["restarts"], status["protection"]) == (1, "Exact"), run.describe()
    assert "from the snapshot" in run.printed
    assert_same(results_in(run.output), results_in(plain.output))
