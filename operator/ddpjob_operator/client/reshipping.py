"""Prepares the code of a retry on a cluster: a new folder, or else a copy of what the old job ran.

The retry needs ConfigMaps of its own, since the old job's are deleted with that job.
"""

import base64
import hashlib
import io
import tarfile

from ddpjob_operator.client import shipping
from ddpjob_operator.client.connection import Connection
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.request import Request
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.spec.job import Code


def prepare(connection: Connection, old: Job, request: Request) -> shipping.Shipment:
    code, options = old.spec.code, request.options
    if options.get("code"):
        options["requirements"] = options.get("requirements") or (code.requirements if code else None)
        return shipping.prepare(request)
    if options.get("requirements"):
        raise Error("a requirements file is shipped with its folder. Give that folder as the code too")
    is_unchanged = request.spec.get("code") == old.manifest["spec"].get("code")
    if code is None or not is_unchanged or (archive := _archive_of(connection, old, code)) is None:
        return shipping.Shipment(request.manifest(), None, [])
    _check_script(archive, request.spec.get("script"), old)
    own, parts = shipping.split(archive, request.name)
    return shipping.Shipment(request.manifest(code=request.spec["code"] | own), None, parts)


def _archive_of(connection: Connection, old: Job, code: Code) -> bytes | None:
    """None for a user's own ConfigMap that the old job never got to copy."""
    if code.archive is None:
        files = _files_in(connection, f"{old.name}-code-{old.uid[:8]}")
        return None if files is None else _packed(files)
    parts = (_files_in(connection, code.part_name(index)) or {} for index in range(code.archive.parts))
    archive = b"".join(data for part in parts for data in part.values())
    if hashlib.sha256(archive).hexdigest() != code.archive.sha256:
        raise Error(f"the code of the job {old.name} is gone from the ConfigMap {code.config_map}. Give it with --code")
    return archive


def _files_in(connection: Connection, name: str) -> dict[str, bytes] | None:
    try:
        found = connection.request("GET", f"{connection.core}/configmaps/{name}")
    except Refused as error:
        if error.status != 404:
            raise
        return None
    texts = {key: text.encode() for key, text in found.get("data", {}).items()}
    return texts | {key: base64.b64decode(data) for key, data in found.get("binaryData", {}).items()}


def _packed(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755  # as a pod mounts them
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _check_script(archive: bytes, script: str | None, old: Job) -> None:
    if script is None or script == old.spec.script or script.startswith("/"):
        return
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        if script.removeprefix("./") not in members.getnames():
            raise Error(f"the script {script!r} is not in the code of the job {old.name}. Ship its folder with --code")
