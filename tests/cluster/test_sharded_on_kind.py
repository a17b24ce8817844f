import pytest

from support.cluster import CLAIM, ClusterJob, config_map, kubectl, signal_container
from support.protected import HARNESS, PROTECTED, results_in, under_torchrun
from support.trainee import assert_same_bits


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_lost_pod_resumes_from_its_peers_copy_and_two_lost_pods_from_the_last_commit(tmp_path):
    script, epochs = PROTECTED / "sharded.py", "8"
    job = ClusterJob.apply(
        "sharded",
        code=config_map("sharded", HARNESS, script),
        script=HARNESS.name,
        args=["--pace", "0.3", script.name, "fsdp"],
        env=[{"name": "EPOCHS", "value": epochs}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        nodes=2,
        checkpoint=CLAIM,
    )

    def lose(*indices):
        """As with a dead node, the agent gets no time to save."""
        pods = [job.pods()[index] for index in indices]
        for pod in pods:
            signal_container(pod, "STOP")
        for pod in pods:
            signal_container(pod, "KILL")
        kubectl("delete", "pod", *(pod["metadata"]["name"] for pod in pods), "--force", "--ignore-not-found")

    def resumes():
        return [
            line.partition(" from ")[2]
            for line in (job.output / "train.log").read_text().splitlines()
            if "resuming" in line
        ]

    job.trains()
    assert not list(job.output.glob("checkpoints/step-*"))
    lose(0)
    job.trains(after_attempt=1)
    assert resumes() == ["the sharded snapshot (with another node's copy of rank 0)"]
    committed = job.wait(lambda status: status.get("lastCheckpoint"))["lastCheckpoint"]
    lose(0, 1)
    job.trains(after_attempt=2)
    assert resumes()[1:] == [f"the checkpoint /ddpjob/volume/{committed['path']}"]
    kubectl("delete", "pod", job.pod_names()[1], "--force", "--grace-period=0")
    job.trains(after_attempt=3)
    job.hurry()
    status = job.ends("Succeeded")
    assert (status["restarts"], status["protection"]) == (0, "Exact")
    assert_same_bits(results_in(job.output), under_torchrun(tmp_path, script, "fsdp", EPOCHS=epochs))
