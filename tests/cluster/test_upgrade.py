"""From the released chart, operator and agent to these."""

import json
import subprocess

import pytest

import ddpjob
from support.cluster import ClusterJob, command, helm_upgrade, kubectl
from support.local import ROOT
from support.trainee import assert_same_bits

RELEASE = "b70d1e6"
# As in the storm, which shares the undisturbed run.
SIZE = ("--epochs", "60")


@pytest.fixture
def released(tmp_path):
    """The release's sources. Its operator image, which holds its agent and its library, is on every node."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project has no commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    command("make", "released-operator", f"SOURCE={tmp_path}")
    command("kind", "load", "docker-image", "--name", "ddpjob", "ddpjob-operator:released")
    return tmp_path


@pytest.mark.timeout(900)
def test_a_job_that_the_release_has_started_recovers_and_finishes_after_an_upgrade(released, torch_image, undisturbed):
    try:
        helm_upgrade("operator.image.tag=released", chart=released / "charts/ddpjob")
        assert "restartOnStall" not in kubectl("get", "crd", "ddpjobs.ddpjob.dev", "-o", "yaml")
        job = ClusterJob.trainee("old", *SIZE, "--pace", 0.5, image=torch_image)
        job.trains()
        assert "protection" not in job.status
    finally:
        helm_upgrade()
    assert job.wait(lambda status: status.get("protection") == "Watched")["attempt"] == 1

    job.patch(spares=1)
    spare = job.ready_spare()
    kubectl("delete", "pod", job.pod_names()[0], "--wait=false")
    job.trains(after_attempt=1)
    assert (job.pod_names()[0], job.status.get("checkRounds")) == (spare, None)
    assert job.repeated_steps() == 0
    assert {pod["spec"]["initContainers"][0]["image"] for pod in job.pods()} == {"ddpjob-operator:released"}
    job.signal_worker(1, "KILL")
    job.trains(after_attempt=2)
    job.hurry()
    assert job.ends("Succeeded")["restarts"] == 1
    assert {json.loads(each.read_text())["format"] for each in job.output.glob("checkpoints/*/manifest.json")} == {1}
    assert_same_bits(ddpjob.load_weights(job.output), undisturbed(*SIZE).weights())
