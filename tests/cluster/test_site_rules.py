"""What clusters ask of their pods: the host's network, limits on every container, their own user, drains, a mesh."""

import contextlib
import json

import pytest
import yaml

from support.cluster import WORKERS, ClusterJob, command, kubectl, leader, refusal
from support.trainee import assert_same_bits
from support.wheels import write_greeting_wheel

ON_HOST = {"spec": {"hostNetwork": True}}


def test_a_job_trains_on_the_hosts_network_and_a_second_says_why_it_waits_for_the_machines(undisturbed):
    first = ClusterJob.trainee("host", "--pace", 0.5, podTemplate=ON_HOST)
    first.trains(workers=2)
    second = ClusterJob.apply("host-too", command=["true"], podTemplate=ON_HOST)
    assert "With hostNetwork a machine has room for one pod" in second.waits_for("Unschedulable")
    first.hurry()
    first.ends("Succeeded")
    assert_same_bits(first.weights(), undisturbed().weights())
    second.ends("Succeeded")


def test_a_quota_that_wants_limits_on_every_container_needs_only_the_jobs_own(namespace, torch_image):
    kubectl("-n", namespace, "create", "quota", "all", "--hard=limits.cpu=8,limits.memory=8Gi,requests.cpu=8")
    bare = ClusterJob.apply("bare", namespace, command=["true"], image=torch_image)
    message = bare.wait(lambda status: "must specify" in status["message"])["message"]
    assert "under `resources`" in message and "ddpjob-init" not in message
    limits = {"limits": {"cpu": "1", "memory": "512Mi"}, "requests": {"cpu": "10m"}}
    ClusterJob.apply("limited", namespace, command=["true"], image=torch_image, resources=limits).ends("Succeeded")


def test_a_job_trains_as_a_user_that_the_image_does_not_know():
    """As on OpenShift, which gives each namespace a range of ids."""
    user = {"securityContext": {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000}}
    ClusterJob.apply("any-user", module="ddpjob.examples.linear_regression", podTemplate={"spec": user}).ends(
        "Succeeded"
    )


def test_the_chart_finds_openshift():
    def is_found(*options):
        rendered = command("helm", "template", "charts/ddpjob", "--show-only=templates/operator.yaml", *options)
        deployment = next(each for each in yaml.safe_load_all(rendered) if each["kind"] == "Deployment")
        return json.loads(deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])["openShift"]

    assert is_found("--api-versions=security.openshift.io/v1") and is_found("--set=openShift=true")
    assert not is_found()


@pytest.mark.soak
def test_a_drain_moves_a_pod_and_repeats_no_step(undisturbed):
    job = ClusterJob.trainee("drained", "--pace", 0.5)
    job.trains(workers=2)
    machine = job.pods()[0]["spec"]["nodeName"]
    drain = ("drain", machine, f"--pod-selector=ddpjob.dev/job={job.name}", "--timeout=100s")
    try:
        assert "--delete-emptydir-data" in refusal(*drain)
        kubectl(*drain, "--delete-emptydir-data")
        job.wait(lambda status: status["attempt"] == 2)
        assert machine not in {pod["spec"]["nodeName"] for pod in job.pods()}
    finally:
        kubectl("uncordon", machine)
    job.hurry()
    status = job.ends("Succeeded")
    assert (status["lastFailure"]["reason"], status["restarts"]) == ("Preempted", 0)
    assert [each.step for each in job.steps()] == list(range(1, 53))
    assert_same_bits(job.weights(), undisturbed().weights())


# Serves a package index once the pod's network works, and never ends by itself.
PROXY = """
trap exit TERM
until python3 -c 'import socket; socket.create_connection(("ddpjob-operator.ddpjob-system.svc", 8080), 1)'
do sleep 1; done
python3 -m http.server --directory /index --bind 127.0.0.1 8000 & wait
"""


@contextlib.contextmanager
def operator_out_of_reach():
    """As for a pod whose traffic is redirected to a proxy that does not listen yet."""
    rule = ("FORWARD", "--destination", leader()["status"]["podIP"], "--protocol", "tcp", "--jump", "REJECT")
    with contextlib.ExitStack() as afterwards:
        for machine in WORKERS:
            command("docker", "exec", machine, "iptables", "--insert", *rule)
            afterwards.callback(command, "docker", "exec", machine, "iptables", "--delete", *rule)
        yield


@pytest.mark.soak
def test_a_job_waits_for_a_sidecar_that_holds_its_network_back_and_stops_it_at_the_end(tmp_path, torch_image):
    wheel = write_greeting_wheel(tmp_path)
    (tmp_path / "requirements.txt").write_text(f"http://127.0.0.1:8000/{wheel.name}\n")
    kubectl("create", "configmap", "meshed", f"--from-file={tmp_path}")
    mounts = [{"name": "index", "mountPath": "/index"}]
    proxy = {"name": "proxy", "image": torch_image, "command": ["sh", "-c", PROXY], "volumeMounts": mounts}
    try:
        with operator_out_of_reach():
            job = ClusterJob.apply(
                "meshed",
                command=["python3", "-c", "import greeting"],
                code={"configMap": "meshed", "requirements": "requirements.txt"},
                podTemplate={
                    "spec": {"containers": [proxy], "volumes": [{"name": "index", "configMap": {"name": "meshed"}}]}
                },
            )
            message = job.waits_for("AgentNotHeard")
        job.ends("Succeeded")
        assert "a mesh's sidecar" in message
        kubectl("wait", "--for=jsonpath={.status.phase}=Failed", "pod", *job.pod_names(), "--timeout=60s")
    finally:
        kubectl("delete", "configmap", "meshed")
