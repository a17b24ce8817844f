"""Turns the arguments of `submit` and `fit` into a `Request`: a validated job, which either client can create."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from ddpjob.uris import is_uri, why_no_uri
from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec import job
from ddpjob_operator.spec.kubernetes import unexpanded
from ddpjob_operator.spec.manifest import check_name, parse_spec


class JobOptions(TypedDict, total=False):
    """The keyword arguments of `submit` and `fit`. All are optional, and `None` is the same as leaving one out.

    Most set the DDPJob field of the same name. Only a cluster uses `image`, `claim`, `secret`, `queue` and
    `requirements`.
    """

    name: str | None
    """The job's name. By default, the name of the script, module or function with a random suffix."""
    nodes: int | None
    """How many nodes train together. On a cluster, each is a pod. The default is 1."""
    min_nodes: int | None
    """The fewest nodes with which the job keeps training while others are missing. The default is `nodes`."""
    spares: int | None
    """How many extra nodes wait, with torch imported, to take a lost node's place at once. The default is 0."""
    preflight: bool | None
    """Whether to check each new node before it trains, and replace a faulty one. By default, only if there are
    spares."""
    workers_per_node: int | None
    """How many training processes each node runs. The default is one for each GPU, or 1 without GPUs."""
    gpus_per_node: int | None
    """How many GPUs each node gets. With the default of 0, the job trains on CPUs."""
    image: str | None
    """The container image of the job's pods. The default is the trainer image that the chart names."""
    env: Mapping[str, str] | None
    """Environment variables for the workers. The values arrive as written: `$(NAME)` is not expanded."""
    claim: str | None
    """The PersistentVolumeClaim that holds the output folder (`checkpoint.claimName`). The default is
    `ddpjob-checkpoints`, if the namespace has that claim and the output does not go to a bucket. Give `""` for no
    claim."""
    output_path: str | os.PathLike[str] | None
    """The job's output folder: a path on the claim (`checkpoint.path`), a bucket's URI (`checkpoint.uri`), or for a
    `LocalClient` a path on this machine. If it holds checkpoints, the job resumes from them. By default the job gets a
    new folder."""
    secret: str | None
    """The Secret that holds the keys of the bucket (`checkpoint.secretName`)."""
    queue: str | None
    """The Kueue LocalQueue in which the job waits to be admitted (`scheduling.queue`)."""
    max_restarts: int | None
    """How many crashes and hangs the job survives (`failurePolicy.maxRestarts`). The default is 5."""
    protect: Literal["auto", "off"] | None
    """With `"auto"`, the default, ddpjob seeds each worker, watches its optimizer steps, and makes Hugging Face's
    `Trainer` and Lightning resume exactly. With `"off"` it does none of that. The script's own calls to `ddpjob` work
    either way."""
    code: str | os.PathLike[str] | None
    """The folder that a `Client` ships to the cluster, and in which a `LocalClient` runs the job. The default is the
    current directory, but `fit` ships a folder only if it is given `code` or `requirements`."""
    requirements: str | os.PathLike[str] | None
    """A requirements file inside the shipped folder. Each pod installs it with pip, on top of the image's packages."""
    spec: Mapping[str, Any] | None
    """Any other fields of the DDPJob's `spec`, in camel case as in a manifest. The other options override them."""


_FIELDS = {
    "nodes": ("nodes",),
    "min_nodes": ("minNodes",),
    "spares": ("spares",),
    "preflight": ("preflight",),
    "workers_per_node": ("workersPerNode",),
    "gpus_per_node": ("gpusPerNode",),
    "image": ("image",),
    "protect": ("protect",),
    "secret": ("checkpoint", "secretName"),
    "queue": ("scheduling", "queue"),
    "max_restarts": ("failurePolicy", "maxRestarts"),
}


@dataclass
class Request:
    metadata: dict[str, Any]
    # As in a manifest, and without `code`, `checkpoint.path` and the default claim, which each client sets in its way.
    spec: dict[str, Any]
    options: JobOptions
    # Files of ours that go with the code, by relative path. The script is then one of them.
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    def manifest(self, **changes: Any) -> dict[str, Any]:
        spec = {**self.spec, **changes}
        parse_spec(spec)
        return {"apiVersion": job.API_VERSION, "kind": job.KIND, "metadata": self.metadata, "spec": spec}


def request_for(program: Mapping[str, Any], stem: str, options: JobOptions, metadata: Mapping[str, Any]) -> Request:
    """`program` holds fields of the spec, and `options` override them."""
    if unknown := options.keys() - JobOptions.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}. The options are {', '.join(JobOptions.__annotations__)}")
    spec = {**(options.get("spec") or {}), **program}
    for option, path in _FIELDS.items():
        if (value := options.get(option)) is not None:
            spec = with_field(spec, path, value)
    spec = _with_storage(spec, options.get("claim"), options.get("output_path"))
    if variables := options.get("env"):
        kept = [variable for variable in spec.get("env") or () if variable.get("name") not in variables]
        spec["env"] = kept + [{"name": name, "value": unexpanded(str(text))} for name, text in variables.items()]
    parse_spec(spec)
    name = options.get("name") or metadata.get("name") or f"{name_from(stem)}-{secrets.token_hex(2)}"
    check_name(name)
    return Request({**metadata, "name": name}, spec, options)


def _with_storage(spec: dict[str, Any], claim: str | None, output: str | os.PathLike[str] | None) -> dict[str, Any]:
    """A claim or a URI that is given as an option replaces the other one in `spec`."""

    def without(*fields: str) -> dict[str, Any]:
        return {name: value for name, value in (spec.get("checkpoint") or {}).items() if name not in fields}

    if output and is_uri(output):
        if reason := why_no_uri(uri := os.fspath(output)):
            raise InvalidJob(reason)
        if claim:
            raise InvalidJob(f"the output cannot go both to {uri} and to the claim {claim}. Leave out one of them")
        return {**spec, "checkpoint": {**without("claimName", "path"), "uri": uri}}
    if claim:
        return {**spec, "checkpoint": {**without("uri"), "claimName": claim}}
    return {**spec, "checkpoint": without("claimName")} if claim == "" and spec.get("checkpoint") else spec


def program_of(script: str | os.PathLike[str] | None, module: str | None, args: Sequence[str]) -> dict[str, Any]:
    if isinstance(args, str):
        raise InvalidJob(f"args is the one string {args!r}. Give a list of strings")
    args = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in args]
    given = {"script": script and os.fspath(script), "module": module, "args": list(args) or None}
    return {name: value for name, value in given.items() if value is not None}


def stem_of(program: Mapping[str, Any]) -> str:
    return str(Path(program["script"]).stem if "script" in program else program.get("module", "").rpartition(".")[2])


def name_from(stem: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", stem.lower())[:40].strip("-") or "job"


def with_field(spec: Mapping[str, Any], path: Sequence[str], value: Any) -> dict[str, Any]:
    return {**spec, path[0]: with_field(spec.get(path[0]) or {}, path[1:], value) if path[1:] else value}
