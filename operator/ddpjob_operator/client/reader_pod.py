"""Builds the manifest of the short-lived pod through which `reader.py` reads a job's output.

The pod reaches the volume or the bucket with the job's own identity and keys, and gets no more access than that.
"""

import contextlib
import posixpath
import secrets
from pathlib import Path

from ddpjob_operator.client import reader_script
from ddpjob_operator.client.connection import Connection
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.pod_logs import pods_of
from ddpjob_operator.cluster.template import BadTemplate, merge
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.spec.job import API_VERSION, GROUP, KIND, TRAINER
from ddpjob_operator.spec.kubernetes import Object, unexpanded
from ddpjob_operator.spec.status import Images

LABEL = f"{GROUP}/reads"

# As in the job's pods, so that their absolute links lead to the same files.
_VOLUME = "/ddpjob/volume"
_DAY = 86400
# The script is in a variable, since a command travels in a URL, whose length a proxy may limit.
_SCRIPT = "DDPJOB_READER"
_COMMAND = ["python3", "-I", "-c", f"import os; exec(os.environ['{_SCRIPT}'])"]
_FROM_THE_JOB = (
    "serviceAccountName",
    "automountServiceAccountToken",
    "imagePullSecrets",
    "nodeSelector",
    "securityContext",
    "dnsPolicy",
    "dnsConfig",
    "hostAliases",
)
_IDENTITY = ("runAsUser", "runAsGroup", "runAsNonRoot", "seLinuxOptions")
# The kinds of volume in which a job may keep a key file or a certificate.
_SMALL_VOLUMES = {"secret", "configMap", "projected"}


def folder_in_pods(job: Job) -> str:
    return posixpath.normpath(f"{_VOLUME}/{'output' if job.spec.checkpoint.output_uri else job.status.output_path}")


def serving_command(job: Job) -> list[str]:
    return [*_COMMAND, job.spec.checkpoint.output_uri or folder_in_pods(job)]


def render(connection: Connection, job: Job) -> Object:
    if job.status.images is None:
        raise Error(f"no operator has seen the job {job.name} yet, so it has no output. See `ddpjob describe`")
    try:
        pod = _pod(job, job.status.images)
    except BadTemplate as error:
        raise Error(f"the job {job.name} has never had a pod, and so has no output: {error}") from None
    with contextlib.suppress(Refused):  # a job that was deleted cannot own it
        if connection.request("GET", f"{connection.jobs}/{job.name}")["metadata"]["uid"] == job.uid:
            owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
            pod["metadata"]["ownerReferences"] = [owner]
    if claim := job.spec.checkpoint.claim_name:
        pod["spec"] |= _beside_the_job(connection, job, claim)
    return pod


def _pod(job: Job, images: Images) -> Object:
    variables = [each.model_dump(by_alias=True, exclude_none=True) for each in job.spec.env]
    own: Object = {"name": TRAINER, "env": variables, "envFrom": [], "volumeMounts": [], "securityContext": {}}
    empty = {"containers": [own], "volumes": [], "tolerations": [], "securityContext": {}}
    template = merge({"metadata": {"labels": {}, "annotations": {}}, "spec": empty}, job.spec.pod_template)
    metadata, spec, trainer = template["metadata"], template["spec"], template["spec"]["containers"][0]
    claim = job.spec.checkpoint.claim_name
    volumes, access = _to_claim(claim, trainer, images) if claim else _to_bucket(job, spec, trainer, images)
    script = {"name": _SCRIPT, "value": unexpanded(Path(reader_script.__file__).read_text())}
    container = {
        "name": TRAINER,
        "imagePullPolicy": "IfNotPresent",
        "command": _COMMAND,
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "2", "memory": "512Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        **access,
        "env": [*access.get("env", []), script],
    }
    container["securityContext"] |= {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    # Labels may grant an identity or a way out of the cluster. A queue's would hold the pod back.
    labels = {key: value for key, value in metadata["labels"].items() if not key.startswith(("kueue.", f"{GROUP}/"))}
    gpu_taint = {"key": job.spec.gpu_resource_name, "operator": "Exists", "effect": "NoSchedule"}
    return {
        "metadata": {
            "name": f"{job.name.replace('.', '-')[:44].rstrip('-')}-reader-{secrets.token_hex(3)}",
            "labels": {**labels, LABEL: job.name},
            "annotations": {} if claim else metadata["annotations"],
        },
        "spec": {
            "automountServiceAccountToken": False,
            **{field: spec[field] for field in _FROM_THE_JOB if field in spec},
            "tolerations": [gpu_taint] * bool(job.spec.gpus_per_node) + spec["tolerations"],
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _DAY,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": volumes,
        },
    }


def _to_claim(claim: str, trainer: Object, images: Images) -> tuple[list[Object], Object]:
    """In the job's image and as its user, since a script may write files that only it can read."""
    identity = {key: value for key, value in trainer["securityContext"].items() if key in _IDENTITY}
    return [{"name": "output", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}], {
        "image": images.trainer,
        "volumeMounts": [{"name": "output", "mountPath": _VOLUME, "readOnly": True}],
        "securityContext": identity if images.agent else {"runAsNonRoot": True, **identity},
    }


def _to_bucket(job: Job, spec: Object, trainer: Object, images: Images) -> tuple[list[Object], Object]:
    """In an image of ours, which has obstore."""
    small = {volume["name"]: volume for volume in spec["volumes"] if volume.keys() & _SMALL_VOLUMES}
    mounts = [mount for mount in trainer["volumeMounts"] if mount.get("name") in small]
    secret = job.spec.checkpoint.secret_name
    # Where the job names no user, the image or the cluster does. OpenShift refuses any but its own.
    user = (spec["securityContext"] | trainer["securityContext"]).get("runAsUser")
    identity = {} if user is None else {"runAsUser": user or 65532}
    return [small[name] for name in sorted({mount["name"] for mount in mounts})], {
        "image": images.agent or images.trainer,
        "env": trainer["env"],
        "envFrom": [{"secretRef": {"name": secret}}] * bool(secret) + trainer["envFrom"],
        "volumeMounts": mounts,
        "securityContext": {"runAsNonRoot": True, **identity},
    }


def _beside_the_job(connection: Connection, job: Job, claim: str) -> Object:
    """A volume that one node at a time can mount must be read on the node that has it."""
    try:
        modes = connection.request("GET", f"{connection.core}/persistentvolumeclaims/{claim}")["spec"]["accessModes"]
    except Refused as error:
        if error.status != 404:
            raise
        raise Error(f"the claim {claim} does not exist, so the job {job.name} has no output") from None
    running = [pod for pod in pods_of(connection, job) if pod["status"].get("phase") == "Running"]
    if not running or "ReadWriteMany" in modes:
        return {}
    if "ReadWriteOncePod" in modes:
        raise Error(f"only one pod at a time can mount the claim {claim}. Suspend {job.name}, or wait for its end")
    return {"nodeName": running[0]["spec"]["nodeName"]}
