"""Builds the request for a retry: a new job with the spec and the output folder of one that has stopped."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ddpjob_operator.client import function
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.request import JobOptions, Request, name_from, program_of, request_for, with_field
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.job import GROUP

RETRY_OF = f"{GROUP}/retry-of"
# A tool that deploys from git would prune a job that has its labels and is not in the repository.
_OF_A_TOOL = re.compile(r"app\.kubernetes\.io/(instance|managed-by)|.*(argoproj\.io|fluxcd\.io|helm\.sh|applyset\.).*")
_PLACE = ("claimName", "uri", "path")


class RetryOptions(TypedDict, total=False):
    """The keyword arguments of `retry`: those of `JobOptions` that a retry may change.

    An option that is left out, or is `None`, keeps the old job's value.
    """

    nodes: int | None
    """How many nodes train together. If the old `minNodes` is higher, it is lowered to this number."""
    min_nodes: int | None
    """The fewest nodes with which the job keeps training while others are missing."""
    spares: int | None
    """How many extra nodes wait, with torch imported, to take a lost node's place at once."""
    preflight: bool | None
    """Whether to check each new node before it trains, and replace a faulty one."""
    workers_per_node: int | None
    """How many training processes each node runs."""
    gpus_per_node: int | None
    """How many GPUs each node gets."""
    image: str | None
    """The container image of the job's pods."""
    env: Mapping[str, str] | None
    """Environment variables to add or change. The old job's other variables stay."""
    secret: str | None
    """The Secret that holds the keys of the bucket (`checkpoint.secretName`)."""
    queue: str | None
    """The Kueue LocalQueue in which the job waits to be admitted (`scheduling.queue`)."""
    max_restarts: int | None
    """How many crashes and hangs the new job survives (`failurePolicy.maxRestarts`). Its count starts at 0."""
    protect: Literal["auto", "off"] | None
    """Whether ddpjob seeds, watches and resumes an unchanged script (`"auto"`), or leaves it alone (`"off"`)."""
    code: str | os.PathLike[str] | None
    """A folder with new code. Without it, a `Client` runs a copy of the old job's code, and a `LocalClient` runs what
    is now in the old job's folder. The retry of a `fit` job takes no folder."""
    requirements: str | os.PathLike[str] | None
    """Another requirements file. It is shipped with its folder, so give `code` too."""
    spec: Mapping[str, Any] | None
    """Fields to merge into the old job's `spec`, in camel case as in a manifest. A value of `None` removes a field, and
    a list replaces the old list."""


def request_for_retry(
    old: Job,
    script: str | os.PathLike[str] | None,
    module: str | None,
    args: Sequence[str] | None,
    from_step: int | None,
    options: JobOptions,
) -> Request:
    """Its `code` is still the old job's, and so is a folder on this machine."""
    _check(old, from_step, options)
    spec = copy.deepcopy(old.manifest["spec"])
    spec.pop("suspend", None)
    checkpoint = spec["checkpoint"] = spec.get("checkpoint") or {}
    checkpoint.pop("fromStep", None)
    if from_step is not None:
        checkpoint["fromStep"] = from_step
    if old.namespace is not None and old.spec.checkpoint.claim_name and old.status.output_path:
        checkpoint["path"] = old.status.output_path
    changes = dict(options.get("spec") or {})
    changes |= program_of(script, module, args or ()) | ({} if args is None or args else {"args": []})
    if any(changes.get(entry) for entry in ("script", "module", "command")):
        changes = dict.fromkeys(("script", "module", "command")) | changes
    spec = _merged(spec, changes)
    if any(spec.get("checkpoint", {}).get(field) != checkpoint.get(field) for field in _PLACE):
        raise _another_output("checkpoint.claimName, uri or path")
    if spec.get("script") == function.SCRIPT and options.get("code"):
        raise Error(f"the job {old.name} runs a function, which no folder replaces. Call fit with its output_path")
    nodes = options.get("nodes") or spec.get("nodes", 1)
    if isinstance(nodes, int) and 0 < nodes < (old.spec.min_nodes or 0) and "minNodes" not in changes:
        spec = with_field(spec, ("minNodes",), nodes)  # as `scale` does
    labels = old.manifest["metadata"].get("labels") or {}
    labels = {name: value for name, value in labels.items() if not _OF_A_TOOL.fullmatch(name)}
    metadata = {"annotations": {RETRY_OF: old.name}, **({"labels": labels} if labels else {})}
    stem = name_from(re.sub(r"(-retry)?-[0-9a-f]{4}$", "", old.name))[:34]
    return request_for(spec, f"{stem}-retry", {**options, "spec": None}, metadata)


def _check(old: Job, from_step: int | None, options: JobOptions) -> None:
    status = old.status
    if not old.is_kept:
        raise Error(
            f"the job {old.name} has no volume and no bucket, so its output ends with its pods and there is nothing "
            "to carry on from. Submit it again, with a claim or checkpoint.uri"
        )
    if not status.is_final and not (status.phase == "Suspended" and old.spec.suspend):
        raise Error(
            f"the job {old.name} is {status.phase}, and two jobs cannot share an output folder. Wait for its end, or "
            "suspend it first"
        )
    if options.get("claim") is not None or options.get("output_path") is not None:
        raise _another_output("claim or output_path")
    if from_step is not None and status.recovery.only_watched and status.last_checkpoint is None:
        raise Error(
            f"the job {old.name} was only watched, so ddpjob has no checkpoint to go back to. Leave out the step, and "
            "have the script load the one of its own files that you want"
        )


def _another_output(what: str) -> Error:
    return Error(f"a retry keeps the job's output, so it takes no {what}. For another output, submit a new job")


def _merged(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As a merge patch does: None removes a field, and a list replaces the old one."""
    merged = dict(old)
    for name, value in changes.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, Mapping) and isinstance(old.get(name), Mapping):
            merged[name] = _merged(old[name], value)
        else:
            merged[name] = value
    return merged
