import json

import pytest
import torch

from ddpjob.examples.data_parallel import TRUE_WEIGHTS
from support.cluster import SYSTEM, WORKERS, ClusterJob, attempt_command, config_map, get, kubectl
from support.plain import AWKWARD_ARGUMENTS, PLAIN_DDP, assert_trained_together
from support.waiting import wait_for


def test_the_example_trains_on_two_nodes_and_leaves_only_its_output_when_deleted():
    kubectl("apply", "-f", "examples/linear-regression.yaml")
    kubectl("wait", "--for=condition=Succeeded", "ddpjob/linear-regression", "--timeout=120s")
    job = ClusterJob("linear-regression")
    assert {pod["spec"]["nodeName"] for pod in job.pods()} == set(WORKERS)
    header, row = (line.split() for line in kubectl("get", "ddpjob", job.name).splitlines())
    assert (header, row[:5]) == (
        ["NAME", "PHASE", "NODES", "STEP", "RESTARTS", "AGE"],
        [job.name, "Succeeded", "2", "500", "0"],
    )
    assert job.status["lastCheckpoint"] == {"step": 500, "path": f"{job.output.name}/checkpoints/step-500-a1"}
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods()} == {"Succeeded"}, "the pods to end", interval=0.3)
    assert {"AttemptStarted", "Succeeded"} <= set(job.event_reasons())

    kubectl("delete", "ddpjob", job.name)
    wait_for(lambda: not get("pods", "-l", f"ddpjob.dev/job={job.name}")["items"], "the pods to go", interval=0.3)
    torch.testing.assert_close(job.weights()["weight"], torch.tensor([[2.0, -3.5]]), atol=0.01, rtol=0)
    assert (job.output / "checkpoints/step-500-a1/manifest.json").exists()


def test_a_plain_script_from_a_config_map_runs_in_an_image_with_only_torch(torch_image):
    name = "9.dotted-" + "x" * 54
    code = config_map("plain", PLAIN_DDP)
    job = ClusterJob.apply(name, image=torch_image, script=PLAIN_DDP.name, args=AWKWARD_ARGUMENTS, code=code, nodes=2)
    job.ends("Succeeded")
    assert all(result["args"] == AWKWARD_ARGUMENTS for result in assert_trained_together(job.logs(), 2))
    assert "NoCheckpointClaim" in job.event_reasons()


def test_a_raise_on_rank_1_is_the_failure_and_not_a_peers_broken_connection(torch_image):
    policy = {"maxRestarts": 1}
    job = ClusterJob.trainee("raises", "--fault", "*,1,forward,5,raise", failurePolicy=policy, image=torch_image)
    status = job.ends("Failed")
    failure, pod = status["lastFailure"], job.pods()[1]
    assert (status["reason"], status["attempt"], status["restarts"]) == ("RestartLimitExceeded", 2, 1)
    assert (failure["reason"], failure["rank"], failure["exitCode"]) == ("WorkerCrashed", 1, 1)
    assert (failure["pod"], failure["node"]) == (pod["metadata"]["name"], pod["spec"]["nodeName"])
    assert failure["message"].endswith("ValueError: bad batch on rank 1")
    kubectl("wait", "--for=condition=Failed", "ddpjob/raises", "--timeout=0s")

    job.patch(failurePolicy={"maxRestarts": 10})
    assert job.wait(lambda status: status["observedGeneration"] == 2)["phase"] == "Failed"


@pytest.fixture
def advertised_gpus():
    def advertise(count):
        for node in WORKERS:
            patch = {"status": {"capacity": {"nvidia.com/gpu": count}, "allocatable": {"nvidia.com/gpu": count}}}
            kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps(patch))

    advertise("2")
    kubectl("taint", "nodes", *WORKERS, "nvidia.com/gpu=present:NoSchedule", "--overwrite")
    yield
    kubectl("taint", "nodes", *WORKERS, "nvidia.com/gpu-")
    advertise("0")


def test_a_gpu_job_is_placed_on_gpu_nodes_and_never_falls_back_to_the_cpu(advertised_gpus):
    job = ClusterJob.apply("gpus", script=PLAIN_DDP.name, code=config_map("plain", PLAIN_DDP), nodes=2, gpusPerNode=2)
    job.ends("Succeeded")
    assert {result["local"] for result in assert_trained_together(job.logs(), 4)} == {"2"}
    assert {pod["spec"]["nodeName"] for pod in job.pods()} == set(WORKERS)
    for pod in job.pods():
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
        assert {"name": "ddpjob-shm", "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]

    # It can start only once the first job has given its GPUs back.
    status = ClusterJob.apply("no-device", module="ddpjob.examples.linear_regression", gpusPerNode=2).ends("Failed")
    assert "asked for 2 GPU(s) per node, but this worker finds none" in status["lastFailure"]["message"]
    assert (status["attempt"], status.get("progress")) == (1, None)


def test_a_finished_job_stops_its_sidecar_keeps_its_logs_and_is_deleted_after_its_time_to_live():
    image = get(*SYSTEM, "deployment", "ddpjob-operator")["spec"]["template"]["spec"]["containers"][0]["image"]
    sidecar = {"name": "sidecar", "image": image, "command": ["sh", "-c", "trap exit TERM; sleep 1000 & wait"]}
    job = ClusterJob.apply("sidecar", command=["echo", "all done"], podTemplate={"spec": {"containers": [sidecar]}})
    job.ends("Succeeded")
    # In either phase the scheduler counts the pod's GPUs as free.
    wait_for(lambda: job.pods()[0]["status"]["phase"] in ("Succeeded", "Failed"), "the pod to end", interval=0.3)
    assert "all done" in job.logs()
    job.patch(ttlSecondsAfterFinished=1)
    kubectl("wait", "--for=delete", "ddpjob/sidecar", "--timeout=60s")


def test_a_job_saves_when_it_is_deleted():
    job = ClusterJob.trainee("deleted", "--pace", 0.05, "--epochs", 1000, nodes=1)
    job.trains()
    kubectl("delete", "ddpjob", job.name, "--cascade=foreground")
    assert list(job.output.glob(f"checkpoints/step-{job.steps()[-1].step}-a1"))


def test_a_job_applied_again_under_its_name_meets_nothing_of_the_old_one():
    old = ClusterJob.trainee("again", "--pace", 0.05, "--epochs", 1000, nodes=1)
    old.trains()
    old_pods = old.pod_names()
    kubectl("delete", "ddpjob", "again", "--cascade=orphan")  # the old pods stay, as they may while they save
    new = ClusterJob.trainee("again", nodes=1)
    status = new.ends("Succeeded")
    assert new.output != old.output
    assert [each.step for each in new.steps()] == list(range(1, 53))
    assert not {pod["name"] for pod in status["pods"]} & set(old_pods)
    kubectl("delete", "pods,configmaps", "-l", "ddpjob.dev/job=again", "--wait=false")


def test_jobs_pass_in_a_namespace_that_enforces_restricted_and_get_no_api_token(namespace):
    level = "pod-security.kubernetes.io/enforce=restricted"
    kubectl("label", "namespace", namespace, level)
    assert (
        "Warning"
        not in attempt_command("kubectl", "label", "--dry-run=server", "namespace", "ddpjob-system", level).stderr
    )
    job = ClusterJob.apply("restricted", namespace, module="ddpjob.examples.linear_regression", nodes=2)
    job.ends("Succeeded")
    mounts = [mount["mountPath"] for mount in job.pods()[0]["spec"]["containers"][0]["volumeMounts"]]
    assert not [path for path in mounts if "serviceaccount" in path]


@pytest.mark.soak
def test_the_hogwild_and_data_parallel_examples_learn():
    kubectl("apply", "-f", "examples/hogwild.yaml", "-f", "examples/data-parallel.yaml")
    assert ClusterJob("hogwild").ends("Succeeded")["progress"]["metrics"]["unexplained"] < 0.1
    ClusterJob("data-parallel").ends("Succeeded")
    learnt = ClusterJob("data-parallel").weights()["linear.weight"]
    torch.testing.assert_close(learnt, torch.tensor(TRUE_WEIGHTS), atol=0.01, rtol=0)
