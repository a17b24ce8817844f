"""From what a user asks for to a job that is ready to be created."""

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
    """What `submit` and `fit` take. Most are a DDPJob's fields of the same name."""

    name: str | None
    nodes: int | None
    min_nodes: int | None
    spares: int | None
    preflight: bool | None
    workers_per_node: int | None
    gpus_per_node: int | None
    image: str | None
    env: Mapping[str, str] | None
    # checkpoint.claimName. By default ddpjob-checkpoints, if the namespace has that claim. "" is none.
    claim: str | None
    # checkpoint.path, or checkpoint.uri for a URI. A given one resumes what it holds.
    output_path: str | os.PathLike[str] | None
    # checkpoint.secretName: the Secret with a bucket's keys.
    secret: str | None
    queue: str | None
    max_restarts: int | None
    protect: Literal["auto", "off"] | None
    # The folder to ship.
    code: str | os.PathLike[str] | None
    requirements: str | os.PathLike[str] | None
    # Any other fields, as in a manifest.
    spec: Mapping[str, Any] | None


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
