import re

import pytest

from support.cluster import WORKERS, ClusterJob, command, config_map, get, kubectl, leader, metrics_of, signal_container
from support.local import COMMAND, ROOT
from support.trainee import TRAINEE
from support.waiting import wait_for

PACED = ("--epochs", "200", "--pace", "0.1")


def faulty_job(fault):
    variables = {"PYTHONPATH": "/ddpjob/code", "TEST_NODE_FAULT": fault, "TEST_FAULTY_NODE": WORKERS[1]}
    return ClusterJob.apply(
        f"checked-{fault}",
        script=TRAINEE.name,
        code=config_map("faulty-node", TRAINEE, ROOT / "tests/support/faulty_node/sitecustomize.py"),
        env=[{"name": name, "value": value} for name, value in variables.items()],
        nodes=2,
        preflight=True,
    )


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "words"), [("slow", "times as long as on its peers"), ("wrong", "is wrong")])
def test_a_node_that_fails_its_check_is_named_replaced_and_avoided(fault, words):
    job = faulty_job(fault)
    status = job.ends("Succeeded")
    assert (status["attempt"], [each["node"] for each in status["failedChecks"]]) == (1, [WORKERS[1]])
    assert [pod["spec"]["nodeName"] for pod in job.pods()] == [WORKERS[0]] * 2
    selector = f"involvedObject.uid={get('ddpjob', job.name)['metadata']['uid']},reason=CheckFailed"
    (event,) = get("events", "--field-selector", selector)["items"]
    assert re.search(f"on the node {WORKERS[1]} has failed its check: .*{words}", event["message"])
    assert re.search(f"Failed check .* on {WORKERS[1]}", command(*COMMAND, "describe", job.name))


@pytest.mark.soak
def test_a_checked_spare_is_shown_takes_over_and_goes_with_the_job():
    job = ClusterJob.trainee("spared", *PACED, spares=1)
    job.trains()
    spare = job.ready_spare()
    assert re.search(rf"Spare +{spare} on \S+ is ready", command(*COMMAND, "describe", job.name))
    assert 'ddpjob_spares_ready{ddpjob="spared",namespace="default"} 1.0' in metrics_of(leader())
    kubectl("delete", "pod", job.pod_names()[0], "--force", "--grace-period=0")
    job.trains(after_attempt=1)
    assert job.pod_names()[0] == spare

    spare, dead = job.ready_spare(), job.pods()[1]
    signal_container(dead, "KILL")
    job.trains(after_attempt=2)
    assert job.pod_names()[1] == spare
    status = job.wait(lambda status: "exited with code 137" in status["lastFailure"]["message"])
    assert (status["restarts"], status.get("failedChecks")) == (0, None)
    job.ready_spare()
    job.patch(suspend=True)
    wait_for(lambda: not job.pods(), "the pods to go", interval=0.3)


@pytest.mark.soak
def test_a_spare_that_is_over_the_quota_holds_nothing_up_and_comes_when_there_is_room(namespace):
    kubectl("-n", namespace, "create", "quota", "few", "--hard=pods=1")
    job = ClusterJob.apply("tight", namespace, command=["sleep", "600"], spares=1)
    assert not job.wait(lambda status: status["phase"] == "Running")["spares"][0]["ready"]
    kubectl("-n", namespace, "delete", "quota", "few")
    job.ready_spare()
    assert job.status["attempt"] == 1
