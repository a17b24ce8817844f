"""Every wait has a reason in the status, and ends by itself when its cause goes away."""

import pytest

from support.cluster import CLAIM, WORKERS, ClusterJob, command, config_map, kubectl
from support.plain import PLAIN_DDP
from support.waiting import wait_for

QUICK = {"command": ["true"]}


def test_what_is_missing_is_named_and_the_job_starts_once_it_is_there(namespace):
    from_secret = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "value"}}}]
    volume = {"spec": {"volumes": [{"name": "extra", "configMap": {"name": "mounted"}}]}}
    volume["spec"]["containers"] = [{"name": "trainer", "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]}]
    jobs = {
        ("ConfigMapNotFound", "'code'"): ClusterJob.apply("code", namespace, **QUICK, code={"configMap": "code"}),
        ("CreateContainerConfigError", 'secret "key" not found'): ClusterJob.apply(
            "key", namespace, **QUICK, env=from_secret
        ),
        ("FailedMount", 'configmap "mounted" not found'): ClusterJob.apply(
            "mount", namespace, **QUICK, podTemplate=volume
        ),
    }
    broken = ClusterJob.apply("broken", namespace, **QUICK, podTemplate={"spec": {"nodeSelectr": {"a": "b"}}})
    assert 'unknown field "spec.nodeSelectr"' in broken.waits_for("InvalidPod")
    for (reason, words), job in jobs.items():
        assert words in job.waits_for(reason)
    assert "FailedMount" in kubectl("-n", namespace, "get", "ddpjob", "mount", "-o", "wide")

    for what in (("configmap", "code"), ("configmap", "mounted"), ("secret", "generic", "key")):
        kubectl("-n", namespace, "create", *what, "--from-literal=value=1")
    for job in jobs.values():
        job.ends("Succeeded")


def test_a_missing_claim_and_one_that_cannot_be_shared_are_named(namespace):
    job = ClusterJob.apply("claim", namespace, **QUICK, nodes=2, checkpoint={"claimName": "small"})
    assert "'small'" in job.waits_for("ClaimNotFound")
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "small"}, "spec": spec}
    kubectl("-n", namespace, "create", "-f", "-", given=claim)
    assert "is ReadWriteOnce, and 2 nodes" in job.waits_for("VolumeNotShareable")
    assert job.pods() == []
    job.patch(nodes=1)
    assert "unbound immediate PersistentVolumeClaims" in job.waits_for("Unschedulable")


@pytest.mark.soak
def test_an_image_that_cannot_be_pulled_or_has_no_python_and_missing_gpus_are_named():
    # Nothing listens on port 1 of the node.
    unpullable = ClusterJob.apply("unpullable", **QUICK, image="127.0.0.1:1/none:1")
    command("docker", "build", "-t", "ddpjob-test-no-python:1", "-", given="FROM ddpjob-operator\nENV PATH=/nowhere\n")
    command("kind", "load", "docker-image", "--name", "ddpjob", "--nodes", ",".join(WORKERS), "ddpjob-test-no-python:1")
    no_python = ClusterJob.apply("no-python", **QUICK, image="ddpjob-test-no-python:1")
    no_gpus = ClusterJob.apply("no-gpus", **QUICK, gpusPerNode=64)
    status = unpullable.wait(lambda status: status["reason"] in ("ErrImagePull", "ImagePullBackOff"))
    assert "127.0.0.1:1/none:1" in status["message"]
    assert "no python3" in no_python.waits_for("NoPython")
    assert "Insufficient nvidia.com/gpu" in no_gpus.waits_for("Unschedulable")


def test_admission_and_a_quota_are_named_and_a_partial_job_gives_its_pods_back(namespace):
    kubectl("-n", namespace, "create", "quota", "small", "--hard=pods=1")
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=baseline")
    refused = ClusterJob.apply("refused", namespace, **QUICK, podTemplate={"spec": {"hostIPC": True}})
    assert "violates PodSecurity" in refused.waits_for("AdmissionRefused")

    partial = ClusterJob.apply("partial", namespace, **QUICK, nodes=2)
    partial.wait(lambda status: "exceeded quota: small" in status["message"])
    assert (partial.status["reason"], len(partial.pods())) == ("QuotaExceeded", 1)
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce-")
    partial.patch(failurePolicy={"startTimeoutSeconds": 1})
    status = partial.ends("Failed")
    assert (status["reason"], "QuotaExceeded" in status["message"]) == ("StartTimeout", True)
    refused.ends("Succeeded")  # on the quota that was given back


def test_a_job_waits_for_the_output_path_of_a_live_job_and_then_resumes_from_it():
    first = ClusterJob.trainee("first", "--pace", 0.2, "--epochs", 20, nodes=1)
    first.trains()
    second = ClusterJob.trainee("second", "--epochs", 20, nodes=1, checkpoint={"path": f"./{first.output.name}/"})
    assert "the job first uses" in second.waits_for("OutputInUse")
    kubectl("delete", "ddpjob", "first")
    second.ends("Succeeded")
    assert [each.step for each in second.steps()] == list(range(1, 261))


def test_a_missing_script_fails_the_job_by_name():
    job = ClusterJob.apply("typo", script="trian.py", code=config_map("plain", PLAIN_DDP), checkpoint=CLAIM)
    status = job.ends("Failed")
    assert status["reason"] == "SetupFailed"
    assert "the script 'trian.py' is not a file in /workspace" in status["message"]
    wait_for(lambda: "trian.py" in job.logs(), "the pod's log", interval=0.3)
