import pytest

from support.cluster import WORKERS, ClusterJob, get, kubectl
from support.trainee import assert_same_bits
from support.waiting import wait_for

SEAT = "example.com/seat"
GANG = {"scheduling": {"gang": "volcano"}, "resources": {"limits": {SEAT: "1"}}}
APART = {"labelSelector": {"matchLabels": {"ddpjob.dev/job": "apart"}}, "topologyKey": "kubernetes.io/hostname"}


@pytest.fixture(autouse=True)
def two_seats_a_machine(create):
    for machine in WORKERS:
        kubectl("patch", "node", machine, "--subresource=status", "-p", f"status: {{capacity: {{{SEAT}: '2'}}}}")
    for machine in WORKERS:
        wait_for(lambda: SEAT in get("node", machine)["status"]["allocatable"], "the seats", interval=1)  # noqa: B023


def is_refused(job, pods):
    """Volcano has looked at all the pods, and has bound none."""
    job.wait(lambda status: status["reason"] == "Queued" and f"{pods}/{pods} tasks in gang" in status["message"], 45)
    return [pod["spec"].get("nodeName") for pod in job.pods()] == [None] * pods


def test_no_pod_of_a_gang_is_bound_until_all_fit_and_a_lost_one_is_replaced(undisturbed):
    holder = ClusterJob.apply("holder", command=["sleep", "1000"], nodes=3, **GANG)
    holder.wait(lambda status: status["phase"] == "Running")
    job = ClusterJob.trainee("gang", "--pace", 0.5, **GANG)
    assert is_refused(job, 2), "one seat is free"
    kubectl("scale", "ddpjob", "holder", "--replicas=2")
    attempt = job.trains(workers=2).attempt
    kubectl("delete", "pod", job.pod_names()[0], "--wait=false")
    job.trains(after_attempt=attempt, workers=2)
    job.hurry()
    job.ends("Succeeded")
    assert_same_bits(job.weights(), undisturbed().weights())


def test_no_pod_is_bound_where_the_seats_suffice_and_the_machines_do_not():
    template = {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}}}
    job = ClusterJob.apply("apart", command=["true"], nodes=3, podTemplate=template, **GANG)
    job.wait(lambda status: "tasks in gang unschedulable" in status["message"], 45)
    assert [pod["spec"].get("nodeName") for pod in job.pods()] == [None] * 3
    kubectl("scale", "ddpjob", "apart", "--replicas=2")
    job.ends("Succeeded")


def test_a_volcano_queue_limits_its_gangs_and_a_suspended_gang_leaves_its_share(create):
    create("scheduling.volcano.sh/v1beta1", "Queue", "small", spec={"weight": 1, "capability": {SEAT: "2"}})
    spec = {**GANG, "nodes": 2, "scheduling": {"gang": "volcano", "volcanoQueue": "small"}}
    first = ClusterJob.apply("first", command=["sleep", "1000"], **spec)
    first.wait(lambda status: status["phase"] == "Running")
    second = ClusterJob.apply("second", command=["sleep", "1000"], **spec)
    assert is_refused(second, 2), "the cluster has two seats, and the queue none"
    first.patch(suspend=True)
    second.wait(lambda status: status["phase"] == "Running")
    first.patch(suspend=False)
    assert is_refused(first, 2)
    kubectl("delete", "ddpjob", "second")
    first.wait(lambda status: status["phase"] == "Running")


def test_a_gang_that_has_ended_leaves_its_share(create):
    create("scheduling.volcano.sh/v1beta1", "Queue", "small", spec={"weight": 1, "capability": {SEAT: "2"}})
    spec = {**GANG, "nodes": 2, "scheduling": {"gang": "volcano", "volcanoQueue": "small"}}
    ClusterJob.apply("fails", command=["false"], failurePolicy={"maxRestarts": 0}, **spec).ends("Failed")
    for name in ("succeeds", "follows"):
        ClusterJob.apply(name, command=["true"], **spec).ends("Succeeded")
