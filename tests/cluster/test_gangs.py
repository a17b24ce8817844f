"""No scheduler is installed. A scheduling gate plays the part of Kueue, and small CRDs hold the PodGroups."""

import json

import pytest

from support.cluster import ClusterJob, get, kubectl
from support.waiting import wait_for

KUEUE = "kueue.x-k8s.io"


def admit(job):
    for name in job.pod_names():
        kubectl("patch", "pod", name, "--type=merge", "-p", '{"spec": {"schedulingGates": null}}')


def test_a_queued_job_is_one_kueue_group_of_a_fixed_size():
    template = {
        "metadata": {"finalizers": [f"{KUEUE}/managed"]},
        "spec": {"schedulingGates": [{"name": f"{KUEUE}/admission"}]},
    }
    job = ClusterJob.apply(
        "queued", command=["sleep", "1000"], nodes=2, scheduling={"queue": "team"}, podTemplate=template
    )

    def groups():
        """Each pod's group, its size, and whether Kueue was told that no replacement will come."""
        pods = [pod["metadata"] for pod in get("pods", "-l", f"{KUEUE}/queue-name=team")["items"]]
        return sorted(
            (
                pod["labels"][f"{KUEUE}/pod-group-name"],
                pod["annotations"][f"{KUEUE}/pod-group-total-count"],
                pod["annotations"].get(f"{KUEUE}/retriable-in-group") == "false",
            )
            for pod in pods
        )

    try:
        assert "the queue team" in job.waits_for("Queued")
        first = job.status["podGroup"]
        wait_for(lambda: groups() == [(first, "2", False)] * 2, groups, interval=0.3)
        assert "activeSince" not in job.status["clock"]
        admit(job)
        job.wait(lambda status: status["phase"] == "Running")

        name = job.pod_names()[1]
        preempted = {
            "type": "TerminationTarget",
            "status": "True",
            "reason": "WorkloadEvicted",
            "message": "for another",
        }
        kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps({"status": {"conditions": [preempted]}}))
        kubectl("delete", "pod", name, "--wait=false")
        assert job.wait(lambda status: status["reason"] == "Queued")["lastFailure"]["reason"] == "Preempted"
        wait_for(lambda: get("pod", name)["status"]["phase"] == "Failed", "a phase that Kueue replaces", interval=0.3)
        assert groups() == [(first, "2", False)] * 3

        kubectl("scale", "ddpjob", "queued", "--replicas=1")
        second = job.wait(lambda status: status.get("podGroup", first) != first)["podGroup"]
        wait_for(lambda: groups() == [(first, "2", True)] * 3 + [(second, "1", False)], groups, interval=0.3)
        kubectl("delete", "ddpjob", "queued")
        wait_for(lambda: all(ended for _, _, ended in groups()), groups, interval=0.3)
    finally:
        kubectl("delete", "ddpjob", "queued", "--ignore-not-found")
        for pod in kubectl("get", "pods", "-l", f"{KUEUE}/queue-name", "-o", "name").split():
            kubectl("patch", pod, "--type=merge", "-p", '{"metadata": {"finalizers": null}}')


@pytest.mark.parametrize(
    ("gang", "group", "version", "where", "key"),
    [
        ("volcano", "scheduling.volcano.sh", "v1beta1", "annotations", "scheduling.k8s.io/group-name"),
        ("coscheduling", "scheduling.x-k8s.io", "v1alpha1", "labels", "scheduling.x-k8s.io/pod-group"),
    ],
)
def test_a_gang_gets_a_pod_group_that_the_job_owns(gang, group, version, where, key):
    template = {} if gang == "volcano" else {"spec": {"schedulerName": "coscheduler"}}
    job = ClusterJob.apply(gang, command=["true"], nodes=3, minNodes=2, scheduling={"gang": gang}, podTemplate=template)
    assert f"{group}/{version}" in job.waits_for("GangSchedulerMissing")
    schema = {
        "type": "object",
        "properties": {"spec": {"type": "object", "properties": {"minMember": {"type": "integer"}}}},
    }
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }
    kubectl("create", "-f", "-", given=definition)
    try:
        job.waits_for("Queued")
        job.patch(nodes=4, minNodes=4)
        wait_for(lambda: len(job.pods()) == 4, "the pods", interval=0.3)
        (pod_group,) = get(f"podgroups.{group}")["items"]
        assert (pod_group["spec"], pod_group["metadata"]["ownerReferences"][0]["name"]) == ({"minMember": 4}, gang)
        assert {pod["metadata"][where][key] for pod in job.pods()} == {pod_group["metadata"]["name"]}
        assert {pod["spec"]["schedulerName"] for pod in job.pods()} == {
            "volcano" if gang == "volcano" else "coscheduler"
        }
        job.patch(nodes=2, minNodes=2)
        wait_for(
            lambda: get(f"podgroups.{group}")["items"][0]["spec"] == {"minMember": 2}, "a smaller gang", interval=0.3
        )
        for suspend, groups in ((True, 0), (False, 1)):
            job.patch(suspend=suspend)
            wait_for(lambda: len(get(f"podgroups.{group}")["items"]) == groups, "the gang", interval=0.3)  # noqa: B023
    finally:
        kubectl("delete", "crd", f"podgroups.{group}")
