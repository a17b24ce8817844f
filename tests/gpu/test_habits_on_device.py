"""Real jobs of a protected script, killed twice, against the same script in plain PyTorch."""

import sys

import pytest

from support.local import write_script
from support.protected import HARNESS, PROTECTED, results_in, without_protect
from support.trainee import assert_same_bits
from support.workers import on_one_worker

SCRIPT = PROTECTED / "on_device.py"
KILLS = ["--kill", "1,15,3", "--kill", "0,12,6"]
HABITS = [
    "fp16 pinned",
    "fp16 fused",
    "bf16 capturable pinned persistent",
    "sync_batch_norm frozen",
    "fused rate_on_device",
    "compiled",
    "recurrent_dropout no_cudnn",
]


def plain_script(folder, arguments, script=SCRIPT):
    def train():
        sys.argv = [script.name, *arguments]
        exec(without_protect(script), {"__name__": "__main__"})

    folder.mkdir()
    return train


@pytest.fixture
def killed_and_plain(tmp_path, start_two_nodes, on_two_ranks):
    def run(device, habits):
        arguments, folder = [device, *habits.split()], tmp_path / "plain"
        job = start_two_nodes(device, script=HARNESS, args=[*KILLS, SCRIPT, *arguments], checkpoint={"everySteps": 5})
        on_two_ranks(device, plain_script(folder, arguments), RESULTS=folder)
        assert job.succeeds()["restarts"] == 2, job.describe()
        assert job.printed.count("from the snapshot") >= 2, job.describe()
        return job, results_in(folder)

    return run


def test_a_killed_job_ends_in_the_same_bits(killed_and_plain, device):
    job, plain = killed_and_plain(device, "fused channels_last")
    assert_same_bits(results_in(job.output), plain)
    assert job.status["protection"] == "Exact", job.describe()


@pytest.mark.parametrize("habits", HABITS)
def test_so_it_does_with_each_habit(killed_and_plain, gpu, habits):
    job, plain = killed_and_plain(gpu, habits)
    assert_same_bits(results_in(job.output), plain)
    assert job.status["protection"] == "Exact", job.describe()


def test_a_lone_worker_resumes_from_its_snapshot_and_then_from_a_checkpoint(tmp_path, start, gpu):
    arguments = [gpu, "bf16", "fused"]
    job = start(script=HARNESS, args=["--kill", "0,15,3", SCRIPT, *arguments], gpusPerNode=1)
    on_one_worker(plain_script(tmp_path / "plain", arguments), RESULTS=tmp_path / "plain")
    assert job.succeeds()["restarts"] == 1
    assert "from the snapshot" in job.printed
    assert_same_bits(results_in(job.output, 1), results_in(tmp_path / "plain", 1))

    (job.output / "rank-0.pt").unlink()
    again = start(script=HARNESS, args=[SCRIPT, *arguments], gpusPerNode=1)
    again.succeeds()
    assert "from the checkpoint" in again.printed
    assert_same_bits(results_in(job.output, 1), results_in(tmp_path / "plain", 1))


def test_dropout_inside_a_recurrent_layer_of_cudnn_cannot_be_restored_and_the_job_says_so(killed_and_plain, gpu):
    job, plain = killed_and_plain(gpu, "recurrent_dropout")
    with pytest.raises(AssertionError):
        assert_same_bits(results_in(job.output), plain)
    assert job.status["protection"] != "Exact"
    assert "cuDNN" in job.status["protectionReason"]


def test_an_accelerate_script_ends_in_the_same_bits(tmp_path, start_two_nodes, on_two_ranks, gpu):
    text = (PROTECTED / "with_accelerate.py").read_text().replace("cpu=True", 'mixed_precision="fp16"')
    script = tmp_path / write_script(tmp_path, text)
    job = start_two_nodes(gpu, script=HARNESS, args=[*KILLS, script], checkpoint={"everySteps": 5})
    on_two_ranks(gpu, plain_script(tmp_path / "plain", [], script), RESULTS=tmp_path / "plain")
    status = job.succeeds()
    assert (status["restarts"], status["protection"]) == (2, "Exact"), job.describe()
    assert_same_bits(results_in(job.output), results_in(tmp_path / "plain"))
