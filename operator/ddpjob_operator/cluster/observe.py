"""Translates a pod's Kubernetes status into the `Node` that the lifecycle works with.

This is where an OOM kill, an eviction, a preemption or a pod that cannot start gets its reason and its message.
"""

import re
from collections.abc import Iterable
from datetime import datetime

from ddpjob.wire.protocol import METRICS_PORT
from ddpjob_operator.lifecycle.situation import SILENCE_SECONDS, Cause, Node, reason_for_exit
from ddpjob_operator.spec.job import TRAINER
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.status import parse_time

_OWN_DISK_LIMIT = re.compile(r"ephemeral local storage usage exceeds|exceeded its local ephemeral|Usage of EmptyDir")
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
_KILLED = 137
_MOUNT_SECONDS = 4
# A Secret may be applied just after its job, and the kubelet looks again only about every 15 s.
_SECRET_SECONDS = 20
_PORT_HINT = f"With hostNetwork a machine has room for one pod of a DDPJob, since each needs port {METRICS_PORT}."
_NOT_HEARD = Cause(
    "AgentNotHeard",
    "the pod runs, but its agent has not called the operator. Read the pod's log, and check DNS, NetworkPolicies and "
    "whether a mesh's sidecar is ready",
)


def trimmed(pod: Object) -> Object:
    """What is worth keeping of thousands of pods. The spec is most of one."""
    spec = {key: value for key, value in pod["spec"].items() if key in ("nodeName", "activeDeadlineSeconds")}
    return {"metadata": {"annotations": {}, **pod["metadata"]}, "spec": spec, "status": pod.get("status", {})}


def node_of(pod: Object, now: datetime) -> Node:
    status = pod.get("status", {})
    deleted = "deletionTimestamp" in pod["metadata"]
    # The trainer container counts, not the pod: a sidecar may keep that running.
    terminated = _container(status, TRAINER).get("state", {}).get("terminated")
    ended = terminated is not None or status.get("phase") in ("Succeeded", "Failed")
    if deleted or ended:
        cause = _why_gone(status, terminated, deleted)
    elif _was_never_picked_up(pod, now):
        ended, cause = True, Cause("NodeLost", f"the node {pod['spec']['nodeName']} does not start the pod")
    else:
        cause = _why_waiting(status, now)
    gated = not (deleted or ended) and cause is not None and cause.reason == "SchedulingGated"
    return Node(pod["metadata"]["name"], pod["spec"].get("nodeName"), deleted, ended, cause, gated)


def stuck_before_start(pods: Iterable[Object], now: datetime) -> Object | None:
    """A pod that has been on its node for a while, and still has no sandbox. Its status does not say why."""
    for pod in pods:
        unready = _condition(pod["status"], "PodReadyToStartContainers", "False")
        is_pending = pod["status"].get("phase") == "Pending" and "deletionTimestamp" not in pod["metadata"]
        if unready and is_pending and _seconds_since(unready["lastTransitionTime"], now) > _MOUNT_SECONDS:
            return pod
    return None


def is_leaving(pod: Object) -> bool:
    """It was deleted, and its node has not reported its end yet."""
    has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
    return "deletionTimestamp" in pod["metadata"] and "nodeName" in pod["spec"] and not has_ended


def is_abandoned(pod: Object, now: datetime, may_be_saving: bool) -> bool:
    """For a pod that is leaving: its node is dead, or its grace period is long over."""
    status, deadline = pod["status"], pod["metadata"]["deletionTimestamp"]
    # When Kubernetes marks a node NotReady, it changes this one condition of its pods, and gives no reason.
    unready = _condition(status, "Ready", "False")
    has_dead_node = unready is not None and "reason" not in unready and _condition(status, "ContainersReady", "True")
    is_overdue = _seconds_since(deadline, now) > SILENCE_SECONDS
    return is_overdue or _was_never_picked_up(pod, now) or (bool(has_dead_node) and not may_be_saving)


def missing_secret(pod: Object, name: str | None, now: datetime) -> str | None:
    """Only the kubelet can tell, since the operator may not read Secrets."""
    status = pod.get("status", {})
    waiting = _container(status, TRAINER).get("state", {}).get("waiting", {})
    if waiting.get("message") != f'secret "{name}" not found' or "startTime" not in status:
        return None
    if _seconds_since(status["startTime"], now) < _SECRET_SECONDS:
        return None
    where = f"the namespace {pod['metadata']['namespace']}"
    return f"the Secret {name!r} under checkpoint.secretName does not exist. Create it in {where}, and start again."


def runs_only_sidecars(pod: Object) -> bool:
    states = {each["name"]: each.get("state", {}) for each in pod["status"].get("containerStatuses", [])}
    return "terminated" in states.get(TRAINER, {}) and any("terminated" not in state for state in states.values())


def pulled_digest(pod: Object, image: str) -> str | None:
    """`image` by digest, if the pod got it from its registry. One that was loaded onto the node has no such name."""
    found = str(_container(pod.get("status", {}), TRAINER).get("imageID", ""))
    repository = re.sub(r":[\w.-]+$", "", image)
    source, _, digest = found.rpartition("://")[2].partition("@")
    return f"{image}@{digest}" if digest and f"/{source}".endswith(f"/{repository}") else None


def _why_gone(status: Object, terminated: Object | None, deleted: bool) -> Cause | None:
    if terminated and terminated.get("reason") == "OOMKilled" and terminated["exitCode"] == _KILLED:
        return Cause(
            "OOMKilled", "the pod went over its memory limit. Raise resources.limits.memory, or use less", _KILLED
        )
    if status.get("reason") == "Evicted" and _OWN_DISK_LIMIT.search(status.get("message", "")):
        return Cause("DiskLimitExceeded", status["message"].strip())
    # The second is Kueue's.
    if disruption := _condition(status, "DisruptionTarget", "True") or _condition(status, "TerminationTarget", "True"):
        return Cause("Preempted", disruption.get("message") or disruption["reason"])
    if deleted:
        return None
    for each in [*status.get("initContainerStatuses", []), _container(status, TRAINER)]:
        if (end := each.get("state", {}).get("terminated")) and (end["exitCode"] or each["name"] == TRAINER):
            return _container_end(each["name"], end)
    return Cause("PodLost", status.get("message") or "the pod ended")


def _container_end(name: str, end: Object) -> Cause:
    last_line = (end.get("message", "").strip().splitlines() or [""])[-1][:500]
    if re.search(r'"python3": executable file not found|ddpjob needs Python', last_line):
        return Cause("NoPython", "the image has no python3 of version 3.10 or later on its PATH. Use one that has")
    code = end["exitCode"]
    reason = reason_for_exit(code) if name == TRAINER else "PodLost"
    message = f"the container {name} exited with code {code}. {last_line}".strip()
    return Cause(reason, message, None if reason == "AgentCrashed" else code)  # fatalExitCodes are the script's


def _why_waiting(status: Object, now: datetime) -> Cause | None:
    if unscheduled := _condition(status, "PodScheduled", "False"):
        message = unscheduled.get("message", "")
        hint = f" {_PORT_HINT}" if "didn't have free ports" in message else ""
        return Cause(unscheduled.get("reason", "Unschedulable"), message + hint)
    for each in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if (waiting := each.get("state", {}).get("waiting")) and waiting.get("reason") not in (None, *_ON_ITS_WAY):
            return Cause(waiting["reason"], waiting.get("message", ""))
    started = _container(status, TRAINER).get("state", {}).get("running", {}).get("startedAt")
    # The lifecycle shows this only for a pod that it has not heard from.
    return _NOT_HEARD if started and _seconds_since(started, now) > SILENCE_SECONDS else None


def _was_never_picked_up(pod: Object, now: datetime) -> bool:
    """A dead node stays Ready for most of a minute, and the scheduler goes on using it."""
    scheduled = _condition(pod.get("status", {}), "PodScheduled", "True")
    if scheduled is None or "startTime" in pod["status"]:
        return False
    return _seconds_since(scheduled["lastTransitionTime"], now) > 2 * SILENCE_SECONDS


def _seconds_since(timestamp: str, now: datetime) -> float:
    return (now - parse_time(timestamp)).total_seconds()


def _container(status: Object, name: str) -> Object:
    return next((each for each in status.get("containerStatuses", []) if each["name"] == name), {})


def _condition(status: Object, kind: str, value: str) -> Object | None:
    return next(
        (each for each in status.get("conditions", []) if (each["type"], each["status"]) == (kind, value)), None
    )
