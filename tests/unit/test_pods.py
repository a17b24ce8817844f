import json
from datetime import datetime, timezone

import pytest

from ddpjob.wire import protocol
from ddpjob_operator.cluster import gangs, observe, pods
from ddpjob_operator.cluster.settings import JobDefaults, Settings
from ddpjob_operator.cluster.template import BadTemplate
from ddpjob_operator.lifecycle.situation import Job
from ddpjob_operator.spec.manifest import parse_spec
from ddpjob_operator.spec.status import JobStatus, Recovery

NOW = datetime(2026, 1, 1, 0, 1, tzinfo=timezone.utc)


@pytest.fixture
def render(tmp_path):
    (tmp_path / "ca.crt").touch()
    settings = Settings(
        trainer_image="trainer:1", operator_image="operator:1", rendezvous_url="", tls_dir=str(tmp_path)
    )

    def render(status=None, defaults=None, open_shift=False, **spec):
        job = Job("demo", "uid", 1, parse_spec({"script": "train.py", **spec}))
        return pods.render(
            job,
            status or JobStatus(output_path="out"),
            1,
            "demo-1-a",
            settings.model_copy(
                update={"job_defaults": JobDefaults.model_validate(defaults or {}), "open_shift": open_shift}
            ),
        )

    return render


def by_name(items):
    return {item["name"]: item for item in items}


def test_only_a_users_image_gets_the_init_container(render):
    assert render()["spec"]["initContainers"] == []
    (init,) = render(image="mine:1")["spec"]["initContainers"]
    assert (init["name"], init["image"]) == ("ddpjob-init", "operator:1")


def config_of(pod):
    return json.loads(by_name(pod["spec"]["containers"][0]["env"])[protocol.CONFIG_VARIABLE]["value"])


def test_a_job_with_a_bucket_writes_to_the_same_local_folder_as_any_other(render):
    first = render(checkpoint={"uri": "s3://b/runs/", "path": "a", "secretName": "keys"})
    later = render(JobStatus(output_path="gs://c", attempt=2), checkpoint={"uri": "gs://c"})
    seen = [[config_of(pod)[key] for key in ("output_dir", "output_uri", "has_run")] for pod in (first, later)]
    assert seen == [["/ddpjob/volume/output", "s3://b/runs/a", False], ["/ddpjob/volume/output", "gs://c", True]]
    assert first["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert "emptyDir" in by_name(first["spec"]["volumes"])["ddpjob-volume"]


@pytest.mark.parametrize(
    ("storage", "given", "source"),
    [
        ({"claimName": "c"}, "old/model.pt", "/ddpjob/volume/old/model.pt"),
        ({"claimName": "c"}, "s3://b/old", "s3://b/old"),
        ({"uri": "s3://b/runs/", "path": "new"}, "./old/", "s3://b/runs/old"),
        ({"uri": "s3://b/runs"}, "gs://c/old", "gs://c/old"),
    ],
)
def test_init_from_is_a_uri_or_begins_where_path_does(render, storage, given, source):
    assert config_of(render(checkpoint={**storage, "initFrom": given}))["init_from"] == source


def test_a_secret_is_missing_only_after_it_had_time_to_arrive():
    def pod(started):
        waiting = {"reason": "CreateContainerConfigError", "message": 'secret "keys" not found'}
        status = {"startTime": started, "containerStatuses": [{"name": "trainer", "state": {"waiting": waiting}}]}
        return {"metadata": {"namespace": "team"}, "status": status}

    assert "Create it in the namespace team" in observe.missing_secret(pod("2026-01-01T00:00:00Z"), "keys", NOW)
    assert observe.missing_secret(pod("2026-01-01T00:00:55Z"), "keys", NOW) is None
    assert observe.missing_secret(pod("2026-01-01T00:00:00Z"), "another", NOW) is None


def test_a_template_is_merged_by_name_and_cannot_break_what_the_job_needs(render):
    trainer = {"name": "trainer", "command": ["sh"], "env": [{"name": "A", "value": "2"}], "workingDir": "/src"}
    template = {
        "metadata": {"labels": {"team": "a", "ddpjob.dev/job": "other"}},
        "spec": {
            "restartPolicy": "Always",
            "containers": [{"name": "sidecar", "image": "s"}, trainer],
            "tolerations": [{"key": "spot"}],
            "volumes": [{"name": "ddpjob-shm", "hostPath": {"path": "/dev/shm"}}],
        },
    }
    pod = render(podTemplate=template, env=[{"name": "A", "value": "1"}, {"name": "B"}], gpusPerNode=2)
    ours, sidecar = pod["spec"]["containers"]
    assert pod["metadata"]["labels"] == {"team": "a", "ddpjob.dev/job": "demo", "ddpjob.dev/index": "1"}
    assert (pod["spec"]["restartPolicy"], ours["command"][0], ours["workingDir"]) == ("Never", "python3", "/src")
    assert sidecar == {"name": "sidecar", "image": "s"}
    assert ours["env"][:2] == [{"name": "A", "value": "2"}, {"name": "B"}]
    assert [each["key"] for each in pod["spec"]["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert by_name(pod["spec"]["volumes"])["ddpjob-shm"] == template["spec"]["volumes"][0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"podTemplate": {"nodeSelector": {}}}, "takes metadata and spec, and not nodeSelector"),
        ({"podTemplate": {"spec": {"containers": "x"}}}, r"podTemplate.spec.containers must be a list"),
        ({"podTemplate": {"spec": {"volumes": [{}]}}}, r"volumes\[0\] must be an object with a name"),
        ({"resources": {"limits": 3}}, "resources.limits must be an object"),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, "ask for GPUs with gpusPerNode"),
    ],
)
def test_a_broken_template_is_named(render, spec, message):
    with pytest.raises(BadTemplate, match=message):
        render(**spec)


def test_new_pods_prefer_other_nodes_after_repeated_faults_on_one(render):
    status = JobStatus(output_path="out", recovery=Recovery(node_faults={"flaky": 2, "unlucky": 1}))
    (term,) = render(status)["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert term["preference"]["matchFields"] == [{"key": "metadata.name", "operator": "NotIn", "values": ["flaky"]}]


def pod_with(status, deleted=False):
    metadata = {"name": "p", **({"deletionTimestamp": "2026-01-01T00:00:00Z"} if deleted else {})}
    return {"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}


def ended(**terminated):
    return {"containerStatuses": [{"name": "trainer", "state": {"terminated": terminated}}]}


DISRUPTED = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]}
BOUND = {"conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}]}


@pytest.mark.parametrize(
    ("pod", "has_ended", "reason"),
    [
        (pod_with(ended(reason="OOMKilled", exitCode=137)), True, "OOMKilled"),
        # The runtime keeps that reason after any process was killed for memory, even one long ago.
        (pod_with(ended(reason="OOMKilled", exitCode=0)), True, "PodLost"),
        (
            pod_with({"phase": "Failed", "reason": "Evicted", "message": "Usage of EmptyDir volume"}),
            True,
            "DiskLimitExceeded",
        ),
        (
            pod_with({"phase": "Failed", "reason": "Evicted", "message": "The node was low", **DISRUPTED}),
            True,
            "Preempted",
        ),
        (pod_with(ended(exitCode=1)), True, "AgentCrashed"),
        (pod_with(ended(exitCode=139)), True, "AgentCrashed"),
        (pod_with(ended(exitCode=137)), True, "PodLost"),
        (pod_with(ended(exitCode=255, reason="Unknown")), True, "PodLost"),
        (pod_with(DISRUPTED, deleted=True), False, "Preempted"),
        (pod_with(BOUND), True, "NodeLost"),
        (pod_with({**BOUND, "startTime": "2026-01-01T00:00:01Z"}), False, None),
    ],
)
def test_a_pods_status_gives_the_cause(pod, has_ended, reason):
    node = observe.node_of(pod, NOW)
    assert (node.ended, node.cause and node.cause.reason) == (has_ended, reason)


@pytest.mark.parametrize(
    ("image", "image_id", "pinned"),
    [
        ("team/train:latest", "hub.example/team/train@sha256:ab", "team/train:latest@sha256:ab"),
        ("localhost:5000/train", "localhost:5000/train@sha256:ab", "localhost:5000/train@sha256:ab"),
        ("train:1", "hub.example/library/import-2026-01-01@sha256:ab", None),
        ("train:1", "sha256:ab", None),
    ],
)
def test_an_image_is_pinned_only_to_a_digest_that_its_registry_has(image, image_id, pinned):
    assert (
        observe.pulled_digest(pod_with({"containerStatuses": [{"name": "trainer", "imageID": image_id}]}), image)
        == pinned
    )


def test_the_charts_defaults_reach_a_pod_and_the_jobs_own_fields_win(render):
    defaults = {
        "runtimeClassName": "nvidia",
        "tolerations": [{"key": "rdma"}],
        "env": {"NCCL_IB_HCA": "mlx5", "NCCL_IB_GID_INDEX": 3},
        "limits": {"rdma/ib": 1, "rdma/other": 1},
    }
    own = {"env": [{"name": "NCCL_IB_HCA", "value": "mine"}], "resources": {"limits": {"rdma/other": 2}}}
    pod = render(defaults=defaults, gpusPerNode=8, **own)["spec"]
    assert (pod["runtimeClassName"], [each["key"] for each in pod["tolerations"]]) == (
        "nvidia",
        ["nvidia.com/gpu", "rdma"],
    )
    assert [each["value"] for each in pod["containers"][0]["env"][:2]] == ["3", "mine"]
    assert pod["containers"][0]["resources"]["limits"] == {"rdma/ib": 1, "rdma/other": 2, "nvidia.com/gpu": 8}
    assert render(defaults=defaults)["spec"]["runtimeClassName"] == "nvidia"
    assert render(defaults={**defaults, "onlyWithGpus": True}) == render()


def test_a_pod_on_the_hosts_network_uses_the_clusters_dns_unless_it_says_otherwise(render):
    def policy(**spec):
        return render(podTemplate={"spec": spec})["spec"].get("dnsPolicy")

    assert (policy(), policy(hostNetwork=True)) == (None, "ClusterFirstWithHostNet")
    assert policy(hostNetwork=True, dnsPolicy="None") == "None"


@pytest.mark.parametrize(("image", "fixed"), [({}, "fsGroup"), ({"image": "mine:1"}, "runAsUser")])
def test_on_openshift_a_pod_names_no_user_and_no_group(render, image, fixed):
    assert fixed in json.dumps(render(**image))
    assert fixed not in json.dumps(render(open_shift=True, **image))


def test_the_init_container_is_never_root(render):
    pod = render(open_shift=True, image="mine:1", podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})
    assert pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"] == 65532


def test_an_agents_exit_code_is_not_taken_for_one_of_the_scripts():
    assert observe.node_of(pod_with(ended(exitCode=1)), NOW).cause.exit_code is None


def test_autoscalers_are_asked_to_leave_a_pod_alone_unless_its_template_lets_them(render):
    karpenter, autoscaler = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    annotations = render(podTemplate={"metadata": {"annotations": {autoscaler: "true"}}})["metadata"]["annotations"]
    assert (annotations[karpenter], annotations[autoscaler]) == ("true", "true")
    assert render()["metadata"]["annotations"][autoscaler] == "false"


def test_a_volcano_group_has_the_jobs_queue_priority_and_requests(render):
    def group_of(**spec):
        spec |= {"nodes": 4, "minNodes": 2, "spares": 1, "scheduling": {"gang": "volcano", "volcanoQueue": "night"}}
        job = Job("demo", "uid", 1, parse_spec({"script": "train.py", **spec}))
        return gangs.pod_group(job, {}, render(**spec)["spec"])["spec"]

    resources = {"requests": {"cpu": "1500m"}, "limits": {"cpu": 8, "memory": "1Gi"}}
    sidecar = {"name": "sidecar", "resources": {"requests": {"cpu": 0.1}}}
    template = {"spec": {"priorityClassName": "high", "containers": [sidecar]}}
    assert group_of(gpusPerNode=10, resources=resources, podTemplate=template) == {
        "minMember": 3,
        "queue": "night",
        "priorityClassName": "high",
        "minResources": {"cpu": "4.8", "memory": str(3 * 2**30), "nvidia.com/gpu": "30"},
    }
    assert group_of() == {"minMember": 3, "queue": "night"}
    with pytest.raises(BadTemplate, match="resources of the container trainer"):
        group_of(resources={"limits": {"memory": "1 GB"}})
