"""Creates a job on the cluster together with its code.

The code travels as an archive, split over ConfigMaps. The job owns them, so they are deleted with it.
"""

import base64
import contextlib
import hashlib
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddpjob.uris import is_uri
from ddpjob_operator.client import project as projects
from ddpjob_operator.client.fit_script import PRINT_HISTORY
from ddpjob_operator.client.project import Project
from ddpjob_operator.client.request import Request, with_field
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.spec.job import JOB_LABEL, OWNER_ANNOTATION, Code
from ddpjob_operator.spec.manifest import parse_spec

if TYPE_CHECKING:  # a dry run needs no Kubernetes client
    from ddpjob_operator.client.connection import Connection
    from ddpjob_operator.spec.kubernetes import Object

DEFAULT_CLAIM = "ddpjob-checkpoints"
_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_PART_BYTES = 1_000_000  # a ConfigMap holds 1 MiB


@dataclass(frozen=True)
class Shipment:
    manifest: dict[str, Any]
    project: Project | None
    parts: list[bytes]


def add_default_claim(connection: "Connection", request: Request) -> None:
    checkpoint = parse_spec(request.spec).checkpoint
    if request.options.get("claim") is None and not (checkpoint.claim_name or checkpoint.uri):
        with contextlib.suppress(Refused):
            connection.request("GET", f"{connection.core}/persistentvolumeclaims/{DEFAULT_CLAIM}")
            request.spec = with_field(request.spec, ("checkpoint", "claimName"), DEFAULT_CLAIM)


def prepare(request: Request) -> Shipment:
    """Needs no cluster."""
    options, changes = request.options, dict[str, Any]()
    if (path := options.get("output_path")) and not is_uri(path):
        changes["checkpoint"] = with_field(request.spec, ("checkpoint", "path"), str(path))["checkpoint"]
    folder, requirements = options.get("code"), options.get("requirements")
    project = Project.find(folder or ".") if folder or requirements else None
    if project is None and not request.files:
        return Shipment(request.manifest(**changes), None, [])
    if request.files:
        changes["args"] = [PRINT_HISTORY]
    elif project is not None and request.spec.get("script"):
        changes["script"] = project.name_of(request.spec["script"], "script")
    named = {"requirements": project.name_of(requirements, "requirements file")} if project and requirements else {}
    code, parts = split(projects.pack(project, request.files), request.name)
    return Shipment(request.manifest(**changes, code=code | named), project, parts)


def split(archive: bytes, job_name: str) -> tuple[dict[str, Any], list[bytes]]:
    """The job's `code`, and what its ConfigMaps hold."""
    parts = [archive[start : start + _PART_BYTES] for start in range(0, len(archive), _PART_BYTES)]
    described = {"parts": len(parts), "sha256": hashlib.sha256(archive).hexdigest()}
    return {"configMap": f"{job_name}-code-{secrets.token_hex(4)}", "archive": described}, parts


def send(connection: "Connection", shipment: Shipment) -> "Object":
    """Returns the job. The code goes first, so that no pod waits for it, and is taken back if the job is refused."""

    name, manifest = shipment.manifest["metadata"]["name"], _with_owner(connection, shipment.manifest)

    def create_job(**query: str) -> "Object":
        try:
            return connection.request("POST", connection.jobs, manifest, fieldValidation="Strict", **query)
        except Refused as error:
            if error.status != 409:
                raise
            where = connection.namespace
            raise Error(f"the job {name} exists already in {where}. Delete it, or choose another name") from None

    if not shipment.parts:
        return create_job()
    create_job(dryRun="All")
    code, folder = Code.model_validate(shipment.manifest["spec"]["code"]), f"{connection.core}/configmaps"
    job = None
    try:
        # The first part owns the others, so that one request hands all of them to the job, or deletes them.
        first = connection.request("POST", folder, _config_map(code, name, 0, shipment.parts[0], []))
        for index, part in enumerate(shipment.parts[1:], 1):
            connection.request("POST", folder, _config_map(code, name, index, part, [_reference(first)]))
        job = create_job()
        connection.request("PATCH", f"{folder}/{code.config_map}", {"metadata": {"ownerReferences": [_reference(job)]}})
    except BaseException:
        for path in [f"{connection.jobs}/{name}"] * (job is not None) + [f"{folder}/{code.config_map}"]:
            with contextlib.suppress(Error):
                connection.request("DELETE", path)
        raise
    return job


def _with_owner(connection: "Connection", manifest: "Object") -> "Object":
    """Kubernetes does not note who has made an object. Before 1.28 it does not tell a user their name either."""
    try:
        owner = connection.request("POST", _WHO_AM_I, {})["status"]["userInfo"]["username"]
    except Error:
        return manifest
    annotations = {OWNER_ANNOTATION: owner, **(manifest["metadata"].get("annotations") or {})}
    return {**manifest, "metadata": {**manifest["metadata"], "annotations": annotations}}


def _config_map(code: Code, job_name: str, index: int, part: bytes, owners: "list[Object]") -> "Object":
    return {
        "metadata": {"name": code.part_name(index), "labels": {JOB_LABEL: job_name}, "ownerReferences": owners},
        "immutable": True,
        "binaryData": {f"part-{index:02}": base64.b64encode(part).decode()},
    }


def _reference(owner: "Object") -> "Object":
    metadata = owner["metadata"]
    return {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]}
