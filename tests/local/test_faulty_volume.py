"""A volume that blocks, as a lost NFS server does, or that refuses the commit of a planned stop."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support.local import TRAINEE
from support.waiting import wait_for

ENDLESS = ["--pace", "0.02", "--epochs", "10000"]
SOON = {"storageTimeoutSeconds": 1}


class Volume:
    def __init__(self, folder):
        self._switch, self._output = folder / "volume-fault", folder / "out"
        paths = [str(Path(__file__).parents[1] / "support/faulty_volume"), os.environ.get("PYTHONPATH")]
        self.env = {"TEST_VOLUME_FAULT": str(self._switch), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def fail(self, how, below=""):
        self._switch.symlink_to(f"{how} {self._output / below}")

    def recover(self):
        self._switch.unlink()


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path)


def condition(run):
    return next((each["status"] for each in run.status["conditions"] if each["type"] == "CheckpointsWritten"), None)


def prints(run, text):
    wait_for(lambda: text in run.printed, lambda: f"{text!r}\n{run.describe()}", 40)


def test_training_goes_on_without_the_volume_and_a_restart_that_needs_it_fails_the_job(start, volume):
    policy = {"storageTimeoutSeconds": 4}
    run = start(
        script=TRAINEE,
        args=ENDLESS,
        workersPerNode=2,
        checkpoint={"everySteps": 2},
        failurePolicy=policy,
        env=volume.env,
    )
    wait_for(lambda: "lastCheckpoint" in run.status, run.describe, 90)
    volume.fail("blocks")
    prints(run, "CheckpointFailed: the volume does not answer")
    step = run.steps()[-1].step + 20
    wait_for(lambda: run.steps()[-1].step > step, run.describe)
    volume.recover()
    wait_for(lambda: run.status["lastCheckpoint"]["step"] > step and condition(run) == "True", run.describe)
    assert run.status["attempt"] == 1

    volume.fail("blocks")
    os.kill(run.worker(1), signal.SIGKILL)
    run.ends(1, seconds=60)
    assert "attempt 2 runs" in run.printed
    assert "StorageTimeout: the volume does not answer" in run.printed


def test_a_last_commit_that_is_stuck_fails_the_job(start, volume):
    volume.fail("blocks", "checkpoints/.tmp-")
    run = start(script=TRAINEE, args=["--epochs", "1"], failurePolicy=SOON, env=volume.env)
    status = run.ends(1, seconds=60)
    assert (status["reason"], status["attempt"], condition(run)) == ("StorageTimeout", 1, "False")


def test_a_resume_that_is_stuck_in_one_file_fails_the_job(start, volume, tmp_path):
    (tmp_path / "out/checkpoints/step-5-a1").mkdir(parents=True)
    os.mkfifo(tmp_path / "out/checkpoints/step-5-a1/manifest.json")
    status = start(script=TRAINEE, failurePolicy=SOON, env=volume.env).ends(1, seconds=60)
    assert (status["reason"], status["attempt"]) == ("StorageTimeout", 1)


def test_a_new_node_whose_volume_blocks_says_so(start, volume, tmp_path):
    volume.fail("blocks")
    # Only the agent meets the fault, so `ddpjob run` can still claim the folder.
    env = [{"name": name, "value": value} for name, value in volume.env.items()]
    spec = {"command": [sys.executable, "-c", "pass"], "env": env, "failurePolicy": SOON}
    manifest = {"apiVersion": "ddpjob.dev/v1", "kind": "DDPJob", "metadata": {"name": "test"}, "spec": spec}
    (tmp_path / "job.yaml").write_text(json.dumps(manifest))
    status = start("job.yaml").ends(1, seconds=40)
    assert (status["reason"], status["attempt"]) == ("StorageTimeout", 0)
    assert f"the volume does not answer at {tmp_path / 'out'}" in status["message"]


def interrupted_on_a_full_volume(start, volume):
    run = start(script=TRAINEE, args=ENDLESS, env=volume.env)
    run.trains()
    volume.fail("full", "checkpoints")
    run.process.send_signal(signal.SIGINT)
    wait_for(lambda: run.status["reason"] in ("WaitingForStorage", "Suspended"), run.describe)
    assert run.status["reason"] == "WaitingForStorage", run.describe()
    prints(run, "Press Ctrl-C to stop without it")
    assert "No space left on device" in run.status["message"]
    return run


def test_a_planned_stop_keeps_its_state_until_the_volume_takes_it(start, volume):
    run = interrupted_on_a_full_volume(start, volume)
    volume.recover()
    status = run.ends(128 + signal.SIGINT)
    assert (status["reason"], status["lastCheckpoint"]["step"]) == ("Suspended", run.steps()[-1].step)
    assert "warning" not in run.printed and run.printed.count("ddpjob: the checkpoint of step") == 1


def test_a_second_ctrl_c_ends_that_wait_and_says_what_is_lost(start, volume):
    run = interrupted_on_a_full_volume(start, volume)
    run.process.send_signal(signal.SIGINT)
    run.process.wait(30)
    assert (
        f"not saved: step {run.steps()[-1].step} has no checkpoint, so a resume starts where this job did"
        in run.printed
    )
