"""Reads a PyTorchJob of Kubeflow's Training Operator."""

from dataclasses import dataclass, replace
from typing import Any

from ddpjob_operator.convert.draft import Draft, take_workers
from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pod import Pod, read_pod
from ddpjob_operator.convert.program import Program, read_program
from ddpjob_operator.spec.documents import FieldPath, dotted
from ddpjob_operator.spec.job import MAX_NODES

_RESTART_POLICIES = ("OnFailure", "Never", "ExitCode", "Always")
_CONTROLLER = "kubeflow.org/training-operator"


@dataclass(frozen=True)
class _Role:
    replicas: int
    restart_policy: str
    pod: Pod
    written: Fields


def read_pytorchjob(spec: Fields, entrypoint: list[str] | None) -> Draft:
    roles = _read_roles(spec)
    # The master's template, since what only one role has is mostly rank 0's: a volume for the model, a key for logs.
    used = roles[0]
    draft = Draft(used.pod, read_program(used.pod, entrypoint), sum(role.replicas for role in roles))
    for other in roles[1:]:
        _compare(used, other, draft.program, entrypoint)
    draft.workers = take_workers(spec, "nprocPerNode") or "auto"
    if "elasticPolicy" in spec.remaining:
        _read_elastic_policy(spec.section("elasticPolicy"), draft)
    for policy in (spec, spec.section("runPolicy")):  # old manifests have these fields directly under spec
        _read_run_policy(policy, used.restart_policy, draft)
    if used.restart_policy == "Never":
        draft.restarts_by_default = False
    elif used.restart_policy == "ExitCode":
        draft.fatal_exit_codes = list(range(1, 128))
    elif used.restart_policy == "Always":
        used.written.note("taken as OnFailure: a DDPJob that has succeeded does not start again", "restartPolicy")
    return draft


def _read_roles(spec: Fields) -> list[_Role]:
    """Those that have pods, the master first."""
    spec.require("pytorchReplicaSpecs", dict, "give a Master, a Worker or both")
    written, roles = spec.section("pytorchReplicaSpecs"), []
    names = sorted(written.remaining, key=str.lower)
    for index, name in enumerate(names):
        if name.lower() not in ("master", "worker") or name.lower() in map(str.lower, names[:index]):
            raise written.problem("a PyTorchJob has one Master and one Worker: rename or remove this", name)
        role = written.section(name)
        replicas = role.count("replicas", most=1 if name.lower() == "master" else MAX_NODES)
        if replicas == 0:
            written.discard(name)
        else:
            roles.append(_read_role(role, replicas or 1))
    if not roles:
        raise written.problem("has no replicas: give the Master or the Worker at least one")
    return roles


def _read_role(role: Fields, replicas: int) -> _Role:
    policy = role.take("restartPolicy", str) or "OnFailure"
    if policy not in _RESTART_POLICIES:
        raise role.problem(f"is {policy!r}: give one of {', '.join(_RESTART_POLICIES)}", "restartPolicy")
    role.require("template", dict, "give the pod's template")
    template = role.section("template")
    template.section("spec").drop("restartPolicy", "Kubeflow too goes by the one beside `template`", default=policy)
    return _Role(replicas, policy, read_pod(template.section("metadata"), template.section("spec"), "pytorch"), role)


def _compare(used: _Role, other: _Role, program: Program, entrypoint: list[str] | None) -> None:
    unheard = replace(other.pod, written=replace(other.pod.written, notes=[]))
    theirs = read_program(unheard, entrypoint)
    if (theirs.entry, theirs.sizes) != (program.entry, program.sizes):
        raise other.pod.written.problem(
            "runs another program, or other arguments, than the Master. A DDPJob runs the same on every node: "
            "give both one command, which can tell them apart by RANK"
        )
    differences = _differences(_comparable(used), _comparable(other), ())
    if differences:
        named = ", ".join(map(dotted, differences))
        other.written.note(f"every node gets the Master's template. The Worker's differs in {named}")


def _comparable(role: _Role) -> Any:
    trainer = {key: value for key, value in role.pod.trainer.items() if key not in ("command", "args")}
    spec = role.pod.spec | {"containers": [trainer | {"name": "pytorch"}, *role.pod.spec["containers"][1:]]}
    return {"restartPolicy": role.restart_policy, "metadata": role.pod.metadata, "spec": spec}


def _differences(ours: Any, theirs: Any, path: FieldPath) -> list[FieldPath]:
    if ours == theirs:
        return []
    ours, theirs = _by_name(ours), _by_name(theirs)
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return [path]
    return [
        difference
        for key in ours | theirs
        for difference in (
            _differences(ours[key], theirs[key], (*path, key)) if key in ours and key in theirs else [(*path, key)]
        )
    ]


def _by_name(value: Any) -> Any:
    """So that one more variable is one difference, and does not shift the others."""
    if not isinstance(value, list):
        return value
    named = {str(item["name"]): item for item in value if isinstance(item, dict) and "name" in item}
    return named if len(named) == len(value) else value


def _read_elastic_policy(policy: Fields, draft: Draft) -> None:
    draft.stretch(policy.count("minReplicas", 1), policy.count("maxReplicas", 1), policy)
    draft.workers = take_workers(policy, "nProcPerNode") or draft.workers
    draft.limit_restarts("elasticPolicy.maxRestarts", policy.count("maxRestarts"))
    defaults = {"rdzvBackend": "c10d", "standalone": False}
    for key in ("rdzvBackend", "rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"):
        policy.drop(key, "the operator brings all the job's nodes together", defaults.get(key))
    policy.drop("metrics", "a DDPJob makes no autoscaler. Its size follows kubectl scale")


def _read_run_policy(policy: Fields, restart_policy: str, draft: Draft) -> None:
    given = {
        "ttlSecondsAfterFinished": policy.count("ttlSecondsAfterFinished"),
        "activeDeadlineSeconds": policy.count("activeDeadlineSeconds", 1),
        "suspend": policy.take("suspend", bool) or None,
    }
    draft.settled |= {key: value for key, value in given.items() if value is not None}
    if restart_policy == "Never":
        policy.drop("backoffLimit", "with restartPolicy Never, the first failure ends the job", default=0)
    draft.limit_restarts("backoffLimit", policy.count("backoffLimit"))
    policy.drop("managedBy", "the ddpjob operator runs the job, in the cluster where it is applied", _CONTROLLER)
    if policy.take("cleanPodPolicy", str) not in (None, "", "None", "Running"):
        advice = "left out: a finished job's pods are stopped, and stay until ttlSecondsAfterFinished"
        policy.note(advice, "cleanPodPolicy")
    _read_scheduling_policy(policy.section("schedulingPolicy"), draft)


def _read_scheduling_policy(policy: Fields, draft: Draft) -> None:
    if (size := policy.count("minAvailable")) is not None:
        draft.gang_size = size, policy
    if queue := policy.take("queue", str):  # of Kubeflow's gang schedulers, only Volcano has queues
        draft.gang, draft.volcano_queue = "volcano", queue
    priority = policy.take("priorityClass", str)
    if priority and draft.pod.spec.setdefault("priorityClassName", priority) != priority:
        policy.note("left out: the pods keep their own priorityClassName", "priorityClass")
