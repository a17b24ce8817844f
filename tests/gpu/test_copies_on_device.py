"""Snapshots whose copy runs beside the next step, and is divided among a node's GPUs."""

import sys

import pytest
import torch

from support.protected import PROTECTED, results_in, without_protect
from support.trainee import SCRIPTS, assert_same_bits

SCRIPT = PROTECTED / "on_device.py"


@pytest.fixture(params=["fused", "foreach"])  # the second keeps Adam's count of steps in host memory
def check(request, tmp_path, on_two_ranks):
    """Starts a job that is killed twice, and compares it with plain PyTorch."""
    arguments = ["cuda", request.param, "channels_last"]

    def train():
        sys.argv = [SCRIPT.name, *arguments]
        exec(without_protect(SCRIPT), train.__dict__)

    def run(start):
        words = ["--kill=1,15", "--kill=0,12", "--snapshots", SCRIPT, *arguments]
        job = start(script=SCRIPTS / "mid_step.py", args=words)
        on_two_ranks("cuda", train, RESULTS=tmp_path)
        assert (job.succeeds()["restarts"], job.status["protection"]) == (2, "Exact"), job.describe()
        assert job.printed.count("from the snapshot") == 2, job.describe()
        assert "steps now wait for snapshots" not in job.printed
        assert_same_bits(results_in(job.output), results_in(tmp_path))
        return job

    return run


def test_a_copy_beside_the_step_resumes_to_the_same_bits(check, start_two_nodes, gpu):
    job = check(lambda **spec: start_two_nodes(gpu, **spec))
    assert "ddpjob-copy" in (job.output / "copied-0.log").read_text()


def test_the_second_gpu_of_a_node_copies_a_portion(check, start, gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("this machine has one GPU")
    job = check(lambda **spec: start(gpusPerNode=2, **spec))
    assert "ddpjob-copy" in (job.output / "copied-1.log").read_text()
