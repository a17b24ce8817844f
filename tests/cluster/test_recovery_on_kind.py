import contextlib
import random

import pytest

import ddpjob
from support.cluster import WORKERS, ClusterJob, get, kubectl, paused, signal_container
from support.trainee import FULL_STORMS, assert_same_bits
from support.waiting import wait_for

SIZE = ("--epochs", "200" if FULL_STORMS else "60")
PACED = (*SIZE, "--pace", "0.1")


def delete_pod(job, index):
    kubectl("delete", "pod", job.pod_names()[index], "--wait=false")


def test_pods_deleted_evicted_scaled_and_suspended_cost_no_restart_and_no_step():
    job = ClusterJob.trainee("planned", *PACED)
    attempt = job.trains().attempt
    # A replaced pod must run what its peers run.
    kubectl("patch", "configmap", "trainee", "-p", '{"data": {"trainee.py": "raise SystemExit(1)"}}')
    for fault, reason in ((lambda: delete_pod(job, 0), "PodLost"), (lambda: job.evict(1), "Preempted")):
        fault()
        attempt = job.trains(after_attempt=attempt).attempt
        assert job.status["lastFailure"]["reason"] == reason
    for nodes in (3, 1):
        kubectl("scale", "ddpjob", job.name, f"--replicas={nodes}")
        attempt = job.trains(after_attempt=attempt, workers=nodes).attempt
        assert len(job.pods()) == nodes
    job.patch(suspend=True)
    assert job.wait(lambda status: status["phase"] == "Suspended")["lastCheckpoint"]["step"] == job.steps()[-1].step
    wait_for(lambda: not job.pods(), "the pods to go", interval=0.3)
    job.patch(suspend=False)
    last = job.trains(after_attempt=attempt)
    assert (job.status["restarts"], job.status["attempt"]) == (0, 6)
    assert [each.step for each in job.steps()][: last.step] == list(range(1, last.step + 1))


def test_an_elastic_job_carries_on_with_one_pod_and_grows_back():
    job = ClusterJob.trainee("elastic", *PACED, minNodes=1)
    attempt = job.trains(workers=2).attempt
    kubectl("cordon", *WORKERS)
    try:
        delete_pod(job, 0)
        attempt = job.trains(after_attempt=attempt, workers=1).attempt
        assert (job.status["phase"], job.status["nodes"]) == ("Running", 1)
    finally:
        kubectl("uncordon", *WORKERS)
    job.trains(after_attempt=attempt, workers=2)
    assert (job.status["restarts"], job.repeated_steps()) == (0, 0)


def test_a_worker_over_the_memory_limit_is_named_and_counted():
    limits = {"limits": {"memory": "900Mi"}}
    job = ClusterJob.trainee("hog", "--fault", "1,1,stepped,5,hog", resources=limits)
    status = job.ends("Succeeded")
    assert (status["lastFailure"]["reason"], status["restarts"]) == ("OOMKilled", 1)


def test_where_two_snapshots_do_not_fit_the_limit_checkpoints_go_straight_to_the_volume():
    job = ClusterJob.trainee("cramped", "--ballast", 300, nodes=1, resources={"limits": {"memory": "1000Mi"}})
    status = job.ends("Succeeded")
    assert (status["attempt"], status["lastCheckpoint"]["step"]) == (1, 52)
    assert "Checkpoints go straight to the volume" in job.logs()


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_a_storm_of_faults_gives_the_same_bits(undisturbed):
    kinds = ["kill"] * 10 + ["freeze", "delete", "evict", "force"] * 2 + ["kill agent", "pause node"]
    chance = random.Random(1)
    chance.shuffle(kinds)
    policy = {"maxRestarts": 20, "hangTimeoutSeconds": 3}
    job = ClusterJob.trainee("storm", *PACED, spares=1, preflight=True, failurePolicy=policy)
    attempt = job.trains().attempt
    for kind in kinds:
        rank, pods = chance.randrange(2), job.pods()
        names, pod = [each["metadata"]["name"] for each in pods[:2]], pods[rank]
        with contextlib.ExitStack() as afterwards:
            if kind in ("kill", "freeze"):
                job.signal_worker(rank, "STOP" if kind == "freeze" else "KILL")
            elif kind == "delete":
                delete_pod(job, rank)
            elif kind == "evict":
                job.evict(rank)
            elif kind == "force":
                kubectl("delete", "pod", names[rank], "--force", "--grace-period=0")
            elif kind == "kill agent":  # as the kernel does under cgroup v2
                signal_container(pod, "KILL")
            else:
                afterwards.enter_context(paused(pod["spec"]["nodeName"]))
            attempt = job.trains(after_attempt=attempt).attempt
        failure = job.status["lastFailure"]
        reasons = {
            "kill": "WorkerCrashed",
            "freeze": "Hung",
            "evict": "Preempted",
            "pause node": "NodeLost",
        }
        assert failure["reason"] == reasons.get(kind, "PodLost"), kind
        if failure["reason"] in ("WorkerCrashed", "Hung"):
            assert (failure["rank"], job.pod_names()[:2]) == (rank, names)
    wait_for(lambda: len(get("pods", "-l", "ddpjob.dev/job=storm")["items"]) == 3, "lost pods to go", interval=0.5)
    job.hurry()
    status = job.ends("Succeeded")
    assert (status["attempt"], status["restarts"]) == (len(kinds) + 1, kinds.count("kill") + kinds.count("freeze"))
    assert "SpareUsed" in job.event_reasons() and "failedChecks" not in status
    wait_for(lambda: all(pod["status"]["phase"] != "Running" for pod in job.pods()), "the agents to end", interval=0.5)
    expected = undisturbed(*SIZE).weights()
    assert_same_bits(job.weights(), expected)
    assert_same_bits(ddpjob.load_weights(job.output), expected)
    assert [row["step"] for row in job.history()] == list(range(1, status["progress"]["step"] + 1))
