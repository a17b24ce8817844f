import pytest

from support.frameworks import FRAMEWORKS, assert_survives


@pytest.mark.parametrize(
    ("package", "script"), [("transformers.trainer", "with_trainer.py"), ("lightning", "with_lightning.py")]
)
def test_an_unchanged_script_resumes_to_the_bits_of_the_plain_one(tmp_path, on_two_ranks, device, package, script):
    pytest.importorskip(package)

    def launch(_, work, **environment):
        return on_two_ranks(device, work, CUBLAS_WORKSPACE_CONFIG=":4096:8", **environment)

    assert_survives(tmp_path, FRAMEWORKS / script, *["gpu"] * (device == "cuda"), kills=["1,step,12"], launch=launch)
