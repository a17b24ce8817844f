import pytest

from support.cluster import ClusterJob, get, kubectl, paused
from support.trainee import assert_same_bits
from support.waiting import wait_for

KUEUE = "kueue.x-k8s.io/v1beta2"
SIZE = ("--epochs", 20)
QUEUED = {"scheduling": {"queue": "team"}, "resources": {"requests": {"cpu": "100m"}}}
SLEEPS = {"command": ["sleep", "1000"], **QUEUED}
QUICK = {"command": ["true"], "nodes": 2, **QUEUED}


@pytest.fixture(autouse=True)
def quota_for_two_pods(create):
    amounts = [{"name": "cpu", "nominalQuota": "200m"}, {"name": "memory", "nominalQuota": "1Gi"}]
    group = {"coveredResources": ["cpu", "memory"], "flavors": [{"name": "any", "resources": amounts}]}
    rules = {"namespaceSelector": {}, "preemption": {"withinClusterQueue": "LowerPriority"}}
    create(KUEUE, "ResourceFlavor", "any")
    create(KUEUE, "ClusterQueue", "all", spec={"resourceGroups": [group], **rules})
    create(KUEUE, "LocalQueue", "team", spec={"clusterQueue": "all"})
    create(KUEUE, "WorkloadPriorityClass", "urgent", value=1000)


def quota_is_freed():
    def admitted():
        return get("clusterqueue", "all")["status"]["reservingWorkloads"]

    wait_for(lambda: admitted() == 0, lambda: kubectl("get", "workloads,pods"), 120, interval=1)


def test_a_job_waits_for_quota_and_an_urgent_one_preempts_the_first_which_resumes_with_the_same_bits(undisturbed):
    first = ClusterJob.trainee("first", *SIZE, "--pace", 0.5, **QUEUED)
    attempt = first.trains(workers=2).attempt
    second = ClusterJob.apply("second", **QUICK)
    status = second.wait(lambda status: "insufficient unused quota for cpu" in status["message"], 30)
    assert (status["phase"], status["reason"]) == ("Pending", "Queued")
    assert not any("nodeName" in pod["spec"] for pod in second.pods())

    label = {"metadata": {"labels": {"kueue.x-k8s.io/priority-class": "urgent"}}}
    urgent = ClusterJob.apply("urgent", nodes=2, podTemplate=label, **SLEEPS)
    urgent.wait(lambda status: status["phase"] == "Running")
    status = first.wait(lambda status: status["reason"] == "Queued")
    assert (status["lastFailure"]["reason"], status["lastCheckpoint"]["step"]) == ("Preempted", first.steps()[-1].step)
    kubectl("delete", "ddpjob", "urgent")

    first.trains(after_attempt=attempt)
    first.hurry()
    assert (first.ends("Succeeded")["restarts"], first.repeated_steps()) == (0, 0)
    assert_same_bits(first.weights(), undisturbed(*map(str, SIZE)).weights())
    second.ends("Succeeded")
    quota_is_freed()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_dead_node_frees_its_quota_and_the_job_goes_on_without_it(undisturbed, nodes):
    whole_quota = {**QUEUED, "resources": {"requests": {"cpu": f"{200 // nodes}m"}}}
    job = ClusterJob.trainee("bereft", *SIZE, "--pace", 0.5, nodes=nodes, workersPerNode=2 // nodes, **whole_quota)
    attempt = job.trains(workers=2).attempt
    with paused(job.pods()[0]["spec"]["nodeName"]):
        job.trains(after_attempt=attempt, seconds=150)
        job.hurry()
        assert job.ends("Succeeded")["lastFailure"]["reason"] == "NodeLost"
        quota_is_freed()
    assert_same_bits(job.weights(), undisturbed(*map(str, SIZE)).weights())


def test_a_job_that_is_deleted_while_its_node_is_dead_frees_its_quota():
    job = ClusterJob.apply("orphan", checkpoint={"saveTimeoutSeconds": 0}, **SLEEPS)
    job.wait(lambda status: status["phase"] == "Running")
    with paused(job.pods()[0]["spec"]["nodeName"]):
        kubectl("delete", "ddpjob", job.name)
        quota_is_freed()


def test_a_deleted_pod_is_replaced_in_its_group_and_a_suspended_or_failed_job_frees_the_quota():
    job = ClusterJob.trainee("steered", *SIZE, "--pace", 0.5, failurePolicy={"maxRestarts": 0}, **QUEUED)
    attempt, group = job.trains(workers=2).attempt, job.status["podGroup"]
    waiting = ClusterJob.apply("waiting", **QUICK)
    waiting.waits_for("Queued")
    kubectl("delete", "pod", job.pod_names()[1], "--wait=false")
    attempt = job.trains(after_attempt=attempt, workers=2).attempt
    assert (job.status["podGroup"], waiting.status["reason"]) == (group, "Queued")
    job.patch(suspend=True)
    waiting.ends("Succeeded")
    quota_is_freed()
    job.patch(suspend=False)
    job.trains(after_attempt=attempt, workers=2)
    job.signal_worker(0, "KILL")
    job.ends("Failed")
    quota_is_freed()


def test_a_misspelt_queue_is_named():
    job = ClusterJob.apply("misspelt", command=["true"], scheduling={"queue": "taem"})
    job.wait(lambda status: "LocalQueue taem doesn't exist" in status["message"], 30)
