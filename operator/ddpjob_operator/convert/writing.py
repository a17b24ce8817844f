"""Turns a `Draft` into a DDPJob, and validates the result as `ddpjob run` would."""

import re

from ddpjob_operator.convert import sizes
from ddpjob_operator.convert.draft import Draft, parse_workers
from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pod import Pod
from ddpjob_operator.convert.scheduling import take_scheduling
from ddpjob_operator.convert.words import NOT_SET, SET_BY_AGENT
from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec.documents import FieldPath
from ddpjob_operator.spec.dump import dump_yaml
from ddpjob_operator.spec.job import API_VERSION, KIND
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.manifest import parse_spec, read_manifest

_OF_THE_CONTAINER = ("image", "script", "module", "command", "args", "env", "resources", "gpusPerNode")


def write_ddpjob(draft: Draft, metadata: Object, job: Fields) -> Object:
    pod = draft.pod
    environment = _take_environment(draft)
    sizes.apply_torchrun_options(draft)
    scheduling = take_scheduling(draft, metadata, job.section("metadata"))
    gpus = sizes.take_gpus(pod)
    workers = sizes.workers_per_node(draft, gpus.get("gpusPerNode", 0))
    if "image" not in pod.trainer:
        pod.written.note("names no image, so the job runs in the chart's trainer image")
    spec = {
        "image": pod.trainer.pop("image", None),
        **draft.program.entry,
        "env": environment,
        "nodes": draft.nodes,
        "minNodes": None if draft.min_nodes == draft.nodes else draft.min_nodes,
        **gpus,
        "workersPerNode": None if workers == gpus.get("gpusPerNode", 1) else workers,
        "resources": pod.trainer.pop("resources"),
        "failurePolicy": _given(_failure_policy(draft, job.section("spec"))),
        "scheduling": _given(scheduling),
        **draft.settled,
        "podTemplate": _pod_template(pod),
    }
    ddpjob = {"apiVersion": API_VERSION, "kind": KIND, "metadata": _given(metadata), "spec": _given(spec)}
    _check(ddpjob, pod, job)
    job.note("the DDPJob has no checkpoint.claimName, so what it writes to DDPJOB_OUTPUT_DIR ends with its pods")
    return ddpjob


def _given(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def _take_environment(draft: Draft) -> list[Object]:
    variables, kept = draft.pod.trainer.pop("env", []), []
    values = " ".join(variable.get("value", "") for variable in variables)
    for variable in variables:
        name = variable["name"]
        if name == "PET_NPROC_PER_NODE" and variable.get("value") and draft.workers == "auto":
            draft.workers = parse_workers(variable["value"], draft.pod.written, "env")
        elif (name in SET_BY_AGENT or name in NOT_SET) and f"$({name})" not in values:
            draft.pod.written.note(f"{name} left out: the operator brings all the job's nodes together", "env")
        else:
            kept.append(variable)
    return kept


def _failure_policy(draft: Draft, written: Fields) -> Object:
    limit = max(draft.restart_limits.values(), default=None if draft.restarts_by_default else 0)
    if len(set(draft.restart_limits.values())) > 1:
        limits = " and ".join(f"{name} ({each})" for name, each in draft.restart_limits.items())
        written.note(f"{limits} become one failurePolicy.maxRestarts of {limit}")
    return {"maxRestarts": limit, "fatalExitCodes": draft.fatal_exit_codes}


def _pod_template(pod: Pod) -> Object:
    """What has not been taken out of the pod."""
    trainer = {key: value for key, value in pod.trainer.items() if key not in ("command", "args")}
    containers = ([trainer] if len(trainer) > 1 else []) + pod.spec["containers"][1:]
    if "serviceAccountName" in pod.spec and "automountServiceAccountToken" not in pod.spec:
        pod.written.note("gets no token of its service account: for that, set automountServiceAccountToken: true")
    return _given({"metadata": _given(pod.metadata), "spec": _given(pod.spec | {"containers": containers})})


def _check(ddpjob: Object, pod: Pod, job: Fields) -> None:
    def place(path: FieldPath) -> str:
        written = pod.written if path[1:] and path[1] in _OF_THE_CONTAINER else job.section("spec")
        return f"{written.place()}as a DDPJob, "

    try:
        parse_spec(ddpjob["spec"], place)
    except InvalidJob as invalid:
        too_long = r"(spec\.(command|args)\[\d+\]: Too long.*)"
        raise InvalidJob(re.sub(too_long, r"\1: move it to a file in a ConfigMap", str(invalid))) from None
    try:
        read_manifest(dump_yaml([ddpjob]).encode(), "")
    except InvalidJob as invalid:  # its line is one of the output, which the user has not seen
        raise InvalidJob(job.place("metadata", "name") + re.sub(r"^(:\d+:)? ", "", str(invalid))) from None
