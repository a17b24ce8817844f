"""Builds the manifest of a job's pod in three layers.

Our defaults come first, and the user's `podTemplate` may override them. The settings without which the job cannot work
go on top.
"""

import posixpath
from pathlib import Path, PurePosixPath

from ddpjob.uris import is_uri
from ddpjob.wire import log_files, protocol, visits
from ddpjob_operator.cluster import gangs
from ddpjob_operator.cluster.outputs import OUTPUT_ANNOTATION, output_key
from ddpjob_operator.cluster.settings import JobDefaults, Settings
from ddpjob_operator.cluster.template import BadTemplate, merge
from ddpjob_operator.lifecycle.restarts import machines_to_avoid
from ddpjob_operator.lifecycle.situation import Job
from ddpjob_operator.rendezvous.agent_config import agent_config
from ddpjob_operator.spec.job import (
    API_VERSION,
    GROUP,
    INDEX_LABEL,
    JOB_LABEL,
    KIND,
    TRAINER,
    CheckpointPolicy,
    JobSpec,
)
from ddpjob_operator.spec.kubernetes import Object, unexpanded
from ddpjob_operator.spec.status import Images, JobStatus

TOKEN_AUDIENCE = f"{GROUP}/rendezvous"

# Kubernetes copies this label from the node to the pod, by default from 1.35 on.
_ZONE = {"fieldRef": {"fieldPath": "metadata.labels['topology.kubernetes.io/zone']"}}
_USER = 65532
_COMMIT_SECONDS = 30
_VOLUME, _KIT, _TOKEN, _CODE = "/ddpjob/volume", "/ddpjob/kit", "/ddpjob/token", "/ddpjob/code"
# What is mirrored to a bucket. It is the same in every job, since scripts store the paths of their files.
_MIRRORED = f"{_VOLUME}/output"
# Karpenter and the cluster autoscaler would otherwise move a training pod to save a machine.
_STAYS = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def owned_by(job: Job) -> Object:
    """Metadata that has Kubernetes delete an object with its job."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid, "controller": True}
    return {"labels": {JOB_LABEL: job.name}, "ownerReferences": [{**owner, "blockOwnerDeletion": True}]}


def code_copy_name(job: Job) -> str:
    return f"{job.name}-code-{job.uid[:8]}"


def images_for(spec: JobSpec, settings: Settings) -> Images:
    if spec.image in (None, settings.trainer_image):
        return Images(trainer=settings.trainer_image)
    return Images(trainer=spec.image, agent=settings.operator_image)


def render(job: Job, status: JobStatus, index: int, name: str, settings: Settings) -> Object:
    """Raises BadTemplate. What else is wrong with a template, the API server says."""
    images = status.images or images_for(job.spec, settings)
    if unknown := job.spec.pod_template.keys() - {"metadata", "spec"}:
        raise BadTemplate(f"podTemplate takes metadata and spec, and not {', '.join(sorted(unknown))}")
    pod = merge(merge(_defaults(job, status, images, settings), gangs.pod_fields(job, status)), job.spec.pod_template)
    _check_gpus(job.spec, pod["spec"]["containers"][0])
    pod = merge(pod, _essentials(job, status, images, settings))
    pod["metadata"]["labels"][INDEX_LABEL] = str(index)
    if pod["spec"].get("hostNetwork"):  # or it gets the machine's name servers, which do not know the operator
        pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {**pod["metadata"], "name": name}, "spec": pod["spec"]}


def _defaults(job: Job, status: JobStatus, images: Images, settings: Settings) -> Object:
    spec = job.spec
    claim = spec.checkpoint.claim_name
    site = settings.job_defaults if spec.gpus_per_node or not settings.job_defaults.only_with_gpus else JobDefaults()
    own = [variable.model_dump(by_alias=True, exclude_none=True) for variable in spec.env]
    unset = site.env.keys() - {variable.name for variable in spec.env}
    container: Object = {
        "name": TRAINER,
        "env": [{"name": name, "value": str(site.env[name])} for name in sorted(unset)] + own,
        "resources": merge({"limits": dict(site.limits), "requests": {}}, spec.resources, "resources"),
        "ports": [{"name": "metrics", "containerPort": protocol.METRICS_PORT}],
        "volumeMounts": [
            {"name": "ddpjob-shm", "mountPath": "/dev/shm"},
            {"name": "ddpjob-volume", "mountPath": _VOLUME},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if all(variable["name"] != protocol.ZONE_VARIABLE for variable in container["env"]):  # a job may name racks
        container["env"].append({"name": protocol.ZONE_VARIABLE, "valueFrom": _ZONE})
    if spec.checkpoint.secret_name:  # the kubelet reads it, so the operator needs no right to
        container["envFrom"] = [{"secretRef": {"name": spec.checkpoint.secret_name}}]
    pod: Object = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": spec.checkpoint.save_timeout_seconds + _COMMIT_SECONDS,
        "initContainers": [] if images.agent is None else [_init_container(spec, images.agent, settings)],
        "containers": [container],
        "volumes": [
            {"name": "ddpjob-shm", "emptyDir": {"medium": "Memory"}},
            {
                "name": "ddpjob-volume",
                **({"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}),
            },
        ],
        **_placement(job, status),
    }
    if images.agent is None:  # a user's image may need root
        container |= {"securityContext": _RESTRICTED, "imagePullPolicy": settings.image_pull_policy}
    if images.agent is None and not settings.open_shift:
        pod["securityContext"] = {"fsGroup": _USER, "fsGroupChangePolicy": "OnRootMismatch"}
    gpu_taint = {"key": spec.gpu_resource_name, "operator": "Exists", "effect": "NoSchedule"}
    if tolerations := [gpu_taint] * bool(spec.gpus_per_node) + site.tolerations:
        pod["tolerations"] = tolerations
    if site.runtime_class_name:
        pod["runtimeClassName"] = site.runtime_class_name
    annotations = {"kubectl.kubernetes.io/default-container": TRAINER, **_STAYS}
    if settings.scrape_annotations:
        annotations |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(protocol.METRICS_PORT)}
    return {"metadata": {"labels": {}, "annotations": annotations}, "spec": pod}


def _placement(job: Job, status: JobStatus) -> Object:
    """Both are preferences. They are never set together, since they would outweigh each other."""
    # To Kueue, a pod with another affinity is no replacement.
    if not job.spec.scheduling.queue and (avoided := machines_to_avoid(status)):
        elsewhere = [{"key": "metadata.name", "operator": "NotIn", "values": [machine]} for machine in avoided]
        preferred = [{"weight": 100, "preference": {"matchFields": [term]}} for term in elsewhere]
        return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}
    own = job.spec.pod_template.get("spec")
    if isinstance(own, dict) and own.keys() & {"affinity", "topologySpreadConstraints"}:
        return {}
    # On separate machines, a second node's snapshot outlives the loss of the first.
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    return {"topologySpreadConstraints": [{**spread, "labelSelector": {"matchLabels": {JOB_LABEL: job.name}}}]}


def _asks_for_root(spec: JobSpec) -> bool:
    own = spec.pod_template.get("spec")
    context = own.get("securityContext") if isinstance(own, dict) else None
    return isinstance(context, dict) and context.get("runAsUser") == 0


def _init_container(spec: JobSpec, image: str, settings: Settings) -> Object:
    user = {} if settings.open_shift and not _asks_for_root(spec) else {"runAsUser": _USER}
    return {
        "name": "ddpjob-init",
        "image": image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["python", "-m", "ddpjob.agent.install", _KIT],
        "volumeMounts": [{"name": "ddpjob-kit", "mountPath": _KIT}],
        "securityContext": {**_RESTRICTED, **user, "readOnlyRootFilesystem": True},
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "64Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _essentials(job: Job, status: JobStatus, images: Images, settings: Settings) -> Object:
    spec, uri = job.spec, job.spec.checkpoint.output_uri
    config = agent_config(
        job,
        settings.rendezvous_url,
        _MIRRORED if uri else posixpath.normpath(f"{_VOLUME}/{status.output_path}"),
        _init_from(spec.checkpoint),
        output_uri=uri,
        has_run=status.attempt > 0,
        token_file=f"{_TOKEN}/token",
        certificate_authority=Path(settings.tls_dir, "ca.crt").read_text(),
        code_dir=_CODE if spec.code else None,
        archive_sha256=spec.code.archive.sha256 if spec.code and spec.code.archive else None,
        requirements=spec.code.requirements if spec.code else None,
        scratch_dir=_KIT,
        names_speakers=True,
        visitors_socket=visits.SOCKET_PATH,
    )
    token = {"serviceAccountToken": {"audience": TOKEN_AUDIENCE, "path": "token", "expirationSeconds": 3600}}
    volumes: Object = {
        _KIT: {"name": "ddpjob-kit", "emptyDir": {}},
        _TOKEN: {"name": "ddpjob-token", "projected": {"sources": [token]}},
    }
    if spec.code is not None and spec.code.archive is not None:
        parts = [{"configMap": {"name": spec.code.part_name(index)}} for index in range(spec.code.archive.parts)]
        volumes[_CODE] = {"name": "ddpjob-code", "projected": {"sources": parts}}
    elif spec.code is not None:
        volumes[_CODE] = {"name": "ddpjob-code", "configMap": {"name": code_copy_name(job), "defaultMode": 0o755}}
    container = {
        "name": TRAINER,
        "image": images.trainer,
        "command": ["python3", f"{_KIT}/agent"] if images.agent else ["python3", "-c", protocol.AGENT_PROGRAM],
        "args": [unexpanded(argument) for argument in spec.program[1:]],
        "env": [
            {"name": protocol.CONFIG_VARIABLE, "value": unexpanded(protocol.encode(config))},
            {"name": protocol.ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": log_files.POD_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": protocol.MACHINE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
        "resources": {"limits": {spec.gpu_resource_name: spec.gpus_per_node} if spec.gpus_per_node else {}},
    }
    pod = {"restartPolicy": "Never", "containers": [container], "volumes": list(volumes.values())}
    key = output_key(spec.checkpoint, status.output_path)
    annotations = {OUTPUT_ANNOTATION: key} if key else {}
    return {"metadata": {**owned_by(job), "annotations": annotations}, "spec": pod}


def _init_from(checkpoint: CheckpointPolicy) -> str | None:
    """A relative one begins where `path` does: at the top of the volume, or at `uri`."""
    if (source := checkpoint.init_from) is None or is_uri(source):
        return source
    return "/".join([checkpoint.uri.rstrip("/") if checkpoint.uri else _VOLUME, *PurePosixPath(source).parts])


def _check_gpus(spec: JobSpec, container: Object) -> None:
    """Otherwise a pod would hold GPUs and train on its CPUs."""
    for kind in ("limits", "requests"):
        if str(container["resources"][kind].get(spec.gpu_resource_name, spec.gpus_per_node)) != str(spec.gpus_per_node):
            raise BadTemplate(f"resources.{kind} has {spec.gpu_resource_name}: ask for GPUs with gpusPerNode instead")
