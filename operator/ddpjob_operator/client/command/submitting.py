"""`ddpjob submit`: builds a job from the command line, and sends it to the cluster or prints it for a dry run."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import click

from ddpjob_operator.client import shipping
from ddpjob_operator.client.command.inputs import is_manifest, read_file
from ddpjob_operator.client.command.options import connect, given_cluster, print_object
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.project import size_text
from ddpjob_operator.client.request import JobOptions, Request, program_of, request_for, stem_of
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.manifest import read_manifest
from ddpjob_operator.spec.metadata import LAST_APPLIED

_USERS_METADATA = ("name", "namespace", "labels", "annotations")


def request_of(target: str, is_module: bool, arguments: Sequence[str], given: dict[str, Any]) -> Request:
    options, namespace = cast(JobOptions, given), given_cluster().get("namespace")
    metadata: dict[str, Any] = {"namespace": namespace} if namespace else {}
    if is_module or not is_manifest(target):
        program = program_of(None if is_module else target, target if is_module else None, arguments)
        return request_for(program, stem_of(program), {**options, "code": options["code"] or "."}, metadata)
    manifest = read_manifest(*read_file(target), checks_metadata=True)
    if manifest.other_kinds:
        say(f"only the DDPJob is submitted. Apply the rest with kubectl: {', '.join(manifest.other_kinds)}")
    metadata = {key: value for key, value in manifest.metadata.items() if key in _USERS_METADATA and value} | metadata
    metadata.get("annotations", {}).pop(LAST_APPLIED, None)
    if namespace and manifest.metadata.get("namespace") not in (None, "", namespace):
        raise Error(f"the manifest is for the namespace {manifest.metadata['namespace']}. Remove that, or leave out -n")
    spec = manifest.spec
    has_own_code = spec.code is not None and spec.code.archive is None  # an archive goes with the job that it was for
    if has_own_code and (options["code"] or options["requirements"]):
        raise Error("the manifest has `code`, so no folder is shipped. Remove that, or --code and --requirements")
    if not has_own_code and (spec.code is not None or (spec.script and Path(spec.script).is_file())):
        options["code"] = options["code"] or "."
        options["requirements"] = options["requirements"] or (spec.code.requirements if spec.code else None)
    program = manifest.raw_spec | ({"args": list(arguments)} if arguments else {})
    return request_for(program, manifest.name, options, metadata)


def show(request: Request, form: str) -> None:
    shipment = shipping.prepare(request)
    print_object(shipment.manifest, form)
    _tell_of_code(shipment, "would ship")


def send(request: Request, follow: bool, form: str | None) -> int:
    client = connect(namespace=request.metadata.get("namespace"))
    shipping.add_default_claim(client.connection, request)
    shipment = shipping.prepare(request)
    job = Job.of(shipping.send(client.connection, shipment))
    _tell_of_code(shipment, "shipped")
    if not job.is_kept:
        say(
            "warning: the job has no volume, so its checkpoints and exports end with its pods. Give one with --claim, "
            "or a bucket's URI with --output-path"
        )
    if form is None:
        click.echo(f"ddpjob/{job.name} created")
    else:
        print_object(job.manifest, form)
    where = given_cluster() | ({"namespace": client.namespace} if "namespace" in request.metadata else {})
    again = shlex.join(["ddpjob", "logs", "-f", job.name, *(f"--{name}={value}" for name, value in where.items())])
    if not follow:
        say(f"to follow it: {again}")
        return 0
    from ddpjob_operator.client.command import following

    try:
        return following.follow(client, job)
    except KeyboardInterrupt:
        say(f"the job runs on. To follow it again: {again}")
        raise


def _tell_of_code(shipment: shipping.Shipment, verb: str) -> None:
    if (project := shipment.project) is None:
        return
    say(f"{verb} {len(project.files)} file(s), {size_text(project.size)}, from {project.folder}")
    for line in project.left_out:
        say(f"warning: {line}")
    if "requirements.txt" in project.files and "requirements" not in shipment.manifest["spec"]["code"]:
        say("requirements.txt is installed only with: -r requirements.txt")
