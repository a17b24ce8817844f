"""Jobs outlive their operator."""

import os
import shutil
from datetime import datetime

import pytest

from support.cluster import (
    SYSTEM,
    ClusterJob,
    attempt_command,
    client,
    command,
    get,
    helm_upgrade,
    kubectl,
    leader,
    signal_container,
)
from support.local import ROOT
from support.waiting import wait_for

# Longer than the silence after which a node counts as lost. It can be raised for a longer run.
AWAY_SECONDS = int(os.environ.get("DDPJOB_TEST_OUTAGE_SECONDS", 17))
PACED = ("--epochs", 120, "--pace", 0.1)


def kill_leader():
    pod = leader()
    signal_container(pod, "KILL")
    kubectl(*SYSTEM, "delete", "pod", pod["metadata"]["name"], "--wait=false")  # or its restarts would back off


def pods_ever_made(job):
    uid = get("ddpjob", job.name)["metadata"]["uid"]
    assert {pod["metadata"]["ownerReferences"][0]["uid"] for pod in job.pods()} == {uid}
    return job.status["podsNamed"], len(get("pods", "-l", f"ddpjob.dev/job={job.name}")["items"])


@pytest.mark.timeout(600)
def test_the_operator_is_lost_during_creation_training_a_restart_and_completion():
    pod = leader()
    job = ClusterJob.trainee("orphaned", *PACED)
    signal_container(pod, "KILL")
    job.trains()

    frozen = leader()
    signal_container(frozen, "STOP")
    wait_for(lambda: leader()["metadata"]["name"] != frozen["metadata"]["name"], "the standby", interval=0.5)
    signal_container(frozen, "CONT")
    step = job.steps()[-1].step
    assert job.wait(lambda status: status.get("progress", {}).get("step", 0) > step)["attempt"] == 1

    # With node 0's agent frozen, the restart stays under way for as long as the test needs.
    pod, first = leader(), job.pods()[0]
    signal_container(first, "STOP")
    job.signal_worker(1, "KILL")
    job.wait(lambda status: status["phase"] == "Restarting")
    signal_container(pod, "KILL")
    signal_container(first, "CONT")
    job.trains(after_attempt=1)

    job.hurry()
    wait_for(lambda: job.steps()[-1].step > 1400, "the last steps")
    kill_leader()
    status = job.ends("Succeeded")
    assert (status["attempt"], status["restarts"], status["lastFailure"]["rank"]) == (2, 1, 1)
    lasted = datetime.fromisoformat(status["completionTime"]) - client().get(job.name).created
    assert status["goodput"]["wallSeconds"] == pytest.approx(
        lasted.total_seconds(), abs=25
    )  # it began without an operator
    assert status["goodput"]["usefulSeconds"] > 0.1 * step
    assert (status["lastCheckpoint"]["step"], pods_ever_made(job)) == (1560, (2, 2))


@pytest.mark.timeout(900)
@pytest.mark.soak
def test_an_upgrade_and_an_uninstall_leave_a_job_running(namespace, tmp_path):
    job = ClusterJob.trainee("survivor", "--epochs", 1000, "--pace", 0.1, checkpoint={"everySeconds": 2})
    bystander = ClusterJob.apply("bystander", command=["true"], suspend=True)
    job.trains()
    image = job.pods()[0]["spec"]["containers"][0]["image"]
    older = shutil.copytree(ROOT / "charts/ddpjob", tmp_path / "older") / "templates/crd.yaml"
    older.write_text(older.read_text().replace("A PyTorch data-parallel training job", "An older release"))
    helm_upgrade(chart=older.parents[1])
    assert "An older release" in kubectl("get", "crd", "ddpjobs.ddpjob.dev", "-o", "yaml")
    try:
        helm_upgrade(
            "trainer.image.tag=next",
            "namespaces={default}",
            "networkPolicy.enabled=true",
            "jobDefaults.env.NCCL_DEBUG=WARN",
        )
        assert "An older release" not in kubectl("get", "crd", "ddpjobs.ddpjob.dev", "-o", "yaml")
        account = "system:serviceaccount:ddpjob-system:ddpjob-operator"
        assert (
            attempt_command(
                "kubectl", "auth", "can-i", "--as", account, "-n", namespace, "create", "pods"
            ).stdout.strip()
            == "no"
        )
        outside = ClusterJob.apply("outside", namespace, command=["true"])
        assert job.steps()[-1].attempt == 1
        kubectl("delete", "pod", job.pod_names()[1], "--wait=false")
        job.trains(after_attempt=1)
        assert job.pods()[1]["spec"]["containers"][0]["image"] == image
        assert {"name": "NCCL_DEBUG", "value": "WARN"} in job.pods()[1]["spec"]["containers"][0]["env"]
        assert outside.status == {}

        command("helm", "uninstall", "ddpjob", *SYSTEM)
        left = job.steps()[-1]
        kubectl("delete", "ddpjob", bystander.name, "--timeout=20s")
        wait_for(lambda: job.steps()[-1].time > left.time + AWAY_SECONDS, "training", AWAY_SECONDS + 60, interval=0.5)
        newest = max(int(folder.name.split("-")[1]) for folder in job.output.glob("checkpoints/step-*"))
        assert newest > (left.step + job.steps()[-1].step) / 2
    finally:
        helm_upgrade()
    step = job.steps()[-1].step
    status = job.wait(lambda status: status.get("progress", {}).get("step", 0) > step)
    assert (status["attempt"], status["restarts"], job.repeated_steps()) == (2, 0, 0)


def test_the_built_in_roles_cover_jobs(namespace):
    def may(role, verb):
        return attempt_command(
            "kubectl", "auth", "can-i", "--as", role, "-n", namespace, verb, "ddpjobs"
        ).stdout.strip()

    for role in ("view", "edit", "admin"):
        kubectl("-n", namespace, "create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    expected = ["yes", "no", "yes", "yes", "yes", "yes"]
    wait_for(
        lambda: [may(role, verb) for role in ("view", "edit", "admin") for verb in ("list", "create")] == expected,
        "the roles",
    )
