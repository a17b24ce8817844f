"""Builds the labels, annotations and PodGroups that make Kueue, Volcano or coscheduling treat a job's pods as a group.

It also reads from Kueue's and Volcano's own objects why they keep a job waiting.
"""

from collections import defaultdict
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from ddpjob_operator.cluster.template import BadTemplate
from ddpjob_operator.lifecycle.situation import Job
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.status import JobStatus

_KUEUE = "kueue.x-k8s.io"
_KUEUE_GROUP = f"{_KUEUE}/pod-group-name"
_KUEUE_RETRIABLE = f"{_KUEUE}/retriable-in-group"
_POD_GROUP_VERSIONS = {"volcano": "scheduling.volcano.sh/v1beta1", "coscheduling": "scheduling.x-k8s.io/v1alpha1"}
_REFUSALS = (("QuotaReserved", "False"), ("Unschedulable", "True"))

# Kueue holds a group's quota and its pods' finalizers for replacements, until this says that none will come.
NO_REPLACEMENT: Object = {"metadata": {"annotations": {_KUEUE_RETRIABLE: "false"}}}


def pod_fields(job: Job, status: JobStatus) -> Object:
    scheduling = job.spec.scheduling
    labels, annotations, spec = {}, {}, {}
    if scheduling.queue:
        labels = {f"{_KUEUE}/queue-name": scheduling.queue, _KUEUE_GROUP: status.pod_group}
        annotations = {f"{_KUEUE}/pod-group-total-count": str(len(status.pods))}
    if scheduling.gang == "volcano":
        annotations["scheduling.k8s.io/group-name"], spec = _pod_group_name(job), {"schedulerName": "volcano"}
    elif scheduling.gang == "coscheduling":
        labels["scheduling.x-k8s.io/pod-group"] = _pod_group_name(job)
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


def pod_group_path(job: Job, namespace: str) -> str:
    """Of the gang scheduler's PodGroup for this job."""
    version = _POD_GROUP_VERSIONS[job.spec.scheduling.gang]
    return f"/apis/{version}/namespaces/{namespace}/podgroups/{_pod_group_name(job)}"


def pod_group(job: Job, metadata: Object, pod_spec: Object) -> Object:
    """`pod_spec` is that of any of the job's pods."""
    fewest = job.spec.fewest_nodes + job.spec.spares
    spec: Object = {"minMember": fewest}
    if job.spec.scheduling.gang == "volcano":  # which queues and preempts by the group, and not by its pods
        given = {"queue": job.spec.scheduling.volcano_queue, "priorityClassName": pod_spec.get("priorityClassName")}
        spec |= {name: value for name, value in {**given, "minResources": _requests(pod_spec, fewest)}.items() if value}
    body = {"metadata": {"name": _pod_group_name(job), **metadata}, "spec": spec}
    return {"apiVersion": _POD_GROUP_VERSIONS[job.spec.scheduling.gang], "kind": "PodGroup", **body}


def verdict_paths(job: Job, status: JobStatus, namespace: str) -> list[str]:
    """Where Kueue or Volcano may say why the job waits. Older releases of Kueue serve only v1beta1."""
    workload, scheduling = f"namespaces/{namespace}/workloads/{status.pod_group}", job.spec.scheduling
    of_kueue = [f"/apis/{_KUEUE}/{version}/{workload}" for version in ("v1beta2", "v1beta1") if scheduling.queue]
    return of_kueue + ([pod_group_path(job, namespace)] if scheduling.gang == "volcano" else [])


def verdict_in(body: Object) -> str | None:
    """`body` is a Workload of Kueue's, or a PodGroup of Volcano's."""
    conditions, checks = (body.get("status", {}).get(part, []) for part in ("conditions", "admissionChecks"))
    refusals = [each.get("message") for each in conditions if (each["type"], each["status"]) in _REFUSALS]
    refusals += [
        f"the admission check {each['name']} is {each['state']}" for each in checks if each["state"] != "Ready"
    ]
    return next(filter(None, refusals), None)


def is_in_a_group(pod: Object) -> bool:
    return _KUEUE_GROUP in pod["metadata"].get("labels", {})


def is_of_an_ended_group(pod: Object, live_group: str | None) -> bool:
    """And Kueue has not been told yet."""
    group = pod["metadata"].get("labels", {}).get(_KUEUE_GROUP)
    return group not in (None, live_group) and _KUEUE_RETRIABLE not in pod["metadata"].get("annotations", {})


def _requests(pod_spec: Object, pods: int) -> dict[str, str]:
    """Of that many pods. As in Kubernetes, a limit stands in for a missing request."""
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    sidecars = [each for each in pod_spec["initContainers"] if each.get("restartPolicy") == "Always"]
    for container in pod_spec["containers"] + sidecars:
        try:
            resources = container.get("resources") or {}
            for name, amount in ((resources.get("limits") or {}) | (resources.get("requests") or {})).items():
                totals[name] += parse_quantity(str(amount)) * pods
        except (ValueError, TypeError, AttributeError) as error:
            raise BadTemplate(f"the resources of the container {container['name']} are not valid: {error}") from None
    return {name: f"{total.normalize():f}" for name, total in totals.items()}


def _pod_group_name(job: Job) -> str:
    return f"{job.name[:54].rstrip('-.')}-{job.uid[:8]}"
