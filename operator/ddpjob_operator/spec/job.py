"""The model of a DDPJob's `spec`, which a user writes: its fields with their defaults, and the rules across fields."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from ddpjob.uris import URI

GROUP = "ddpjob.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "DDPJob"
PLURAL = "ddpjobs"
# Of a job's pods.
JOB_LABEL = f"{GROUP}/job"
OWNER_ANNOTATION = f"{GROUP}/owner"
INDEX_LABEL = f"{GROUP}/index"
TRAINER = "trainer"

MAX_WORKERS = 256
MAX_NODES = 1024
MAX_SPARES = 64
MAX_NAME_LENGTH = 63
# The status keeps the time of each.
MAX_RESTARTS_IN_WINDOW = 100
_INT32 = 2**31 - 1
_USUAL_RESTARTS = 5
OBJECT_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
_NO_NUL = r"^[^\x00]*$"

Count = Annotated[int, Field(ge=0, le=_INT32)]
NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]
Argument = Annotated[str, Field(max_length=4096, pattern=_NO_NUL)]
Text = Annotated[str, Field(min_length=1, max_length=1024, pattern=_NO_NUL)]
ObjectName = Annotated[str, Field(max_length=253, pattern=OBJECT_NAME)]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


class EnvVar(Section):
    name: Annotated[str, Field(max_length=253, pattern=r"^[ -<>-~]+$")]
    """The variable's name."""
    value: Annotated[str, Field(max_length=32768, pattern=_NO_NUL)] | None = None
    """The variable's value. As in a container, $(NAME) stands for an earlier variable."""
    value_from: dict[str, Any] | None = None
    """Where the value comes from, as in a container: secretKeyRef, configMapKeyRef, fieldRef or resourceFieldRef."""


class Archive(Section):
    parts: Annotated[int, Field(ge=1, le=64)]
    """How many ConfigMaps the archive is split over. Part 0 is in configMap, and part n in <configMap>-<n>. Each is
    under the key part-<n, in two digits>."""
    sha256: Annotated[str, Field(max_length=64, pattern=r"^[0-9a-f]{64}$")]
    """The checksum of the whole archive. Each pod checks it, so that a replaced pod runs the same code as its peers."""


class Code(Section):
    config_map: ObjectName
    """The ConfigMap that holds the files, in the job's namespace. The operator copies it when the job starts, so later
    edits do not reach the job."""
    archive: Archive | None = None
    """Set by `ddpjob submit`, which ships a whole folder as a .tar.gz that is split over ConfigMaps. The operator does
    not copy those."""
    requirements: Text | None = None
    """A requirements.txt among the files, which pip installs once in each pod, on top of the image's packages."""

    def part_name(self, index: int) -> str:
        return f"{self.config_map}-{index}" if index else self.config_map


class CheckpointPolicy(Section):
    claim_name: ObjectName | None = None
    """The PersistentVolumeClaim for the job's output folder, which holds its checkpoints, logs and results. All the
    job's pods must be able to mount it. With neither a claim nor a uri, checkpoints are lost with their pod."""
    uri: Text | None = None
    """The job's output folder in a bucket, in place of a claim: s3://bucket/folder, gs://bucket/folder or
    az://container/folder. If the folder holds checkpoints, the job resumes from them."""
    secret_name: ObjectName | None = None
    """A Secret with the bucket's keys, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL. Its entries become environment
    variables of the pods. Without one, the pods reach the bucket with their own identity."""
    path: Text | None = None
    """The job's output folder, relative to the volume or to uri. If the folder holds checkpoints, the job resumes from
    them. Default on a volume: <name>-<start of uid>."""
    init_from: Text | None = None
    """Weights to start from: a checkpoint's folder or an exported file, on the volume or as a URI. The job loads them
    only if it has nothing to resume from."""
    from_step: Annotated[int, Field(ge=1, le=_INT32)] | None = None
    """Resume from the checkpoint of this step in place of the newest. Later checkpoints are set aside: they stay in
    storage, but no job resumes from them. `ddpjob retry --from-step` sets this field."""
    every_seconds: Count = 300
    """How often the job writes a checkpoint, in seconds. With 0, time triggers none."""
    every_steps: Count = 0
    """Also write a checkpoint every this many steps. With 0, the count of steps triggers none."""
    keep: Annotated[int, Field(ge=1, le=_INT32)] = 3
    """How many checkpoints stay on the volume or in the bucket. The oldest go first. Those that the script saves under
    a name, such as best, do not count."""
    save_timeout_seconds: Annotated[int, Field(ge=0, le=86400)] = 60
    """How long the workers get to finish their step and save at a planned stop, such as a suspension, a resize or an
    eviction. The pod's grace period is 30 s longer, which leaves time to write the checkpoint."""

    @property
    def output_uri(self) -> str | None:
        return self.uri and "/".join([self.uri.rstrip("/"), *PurePosixPath(self.path or "").parts])


class FailurePolicy(Section):
    # The API server fills in maxRestarts, and the operator could not tell that from a given 5. So where a job has no
    # failurePolicy at all, the server also leaves this mark. A job that was stored without it keeps its count.
    model_config = ConfigDict(json_schema_extra={"x-default": {"onRepeatedError": "auto"}})

    max_restarts: Count = _USUAL_RESTARTS
    """How many crashes and hangs the job survives. Lost pods, lost nodes and resizes do not count."""
    restart_window_seconds: Annotated[int, Field(ge=1, le=_INT32)] | None = None
    """If set, only the restarts within this many seconds before a crash count toward maxRestarts, which may then be 100
    at most. Default: all of the job's restarts count."""
    on_repeated_error: Literal["auto", "fail", "restart"] | None = None
    """What happens when an exception comes for the third time at the same step with the same traceback. With fail, the
    job fails. With restart, it counts as any other crash. With auto, the job fails if maxRestarts is 5, and otherwise
    restarts. If this field is unset, the job fails unless maxRestarts is set. On a cluster, the API server fills in
    maxRestarts as soon as any field of failurePolicy is given, so set this one too in that case."""
    fatal_exit_codes: Annotated[list[Annotated[int, Field(ge=1, le=255)]], Field(max_length=255)] = []
    """Exit codes that fail the job at once. A signal counts as 128 plus its number."""
    hang_timeout_seconds: Count = 600
    """How long a job may go without progress on any worker, counted from its first step on. After that, a job whose
    state ddpjob saves (Trainer, Lightning, ddpjob.protect or ddpjob.init) is restarted. For other scripts, see
    restartOnStall. 0 turns the limit off."""
    restart_on_stall: bool = False
    """Also restart the job on a stall: when all its ranks are stuck inside a step, or when a script whose steps ddpjob
    only watches makes none for hangTimeoutSeconds. A long step or evaluation can look the same, so by default ddpjob
    only posts an event and stores the ranks' stacks."""
    start_timeout_seconds: Count = 900
    """How long the job may wait for enough pods, at its start or after a fault. After that it fails and frees its pods.
    Time in a queue does not count. 0 turns the limit off."""
    storage_timeout_seconds: Count = 600
    """How long the job waits for a volume that does not answer, before it fails. It also limits how long a planned stop
    keeps the pods while the volume refuses their checkpoint, and how long a job that is failing anyway waits for its
    bucket. 0 turns the limit off."""

    @property
    def fails_on_repeated_error(self) -> bool:
        if self.on_repeated_error is None:
            return "max_restarts" not in self.model_fields_set
        is_usual = self.max_restarts == _USUAL_RESTARTS
        return self.on_repeated_error == "fail" or (self.on_repeated_error == "auto" and is_usual)


class Scheduling(Section):
    queue: Annotated[str, Field(max_length=63, pattern=r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$")] = ""
    """The Kueue LocalQueue in which the job waits. Kueue admits all the job's pods together, so minNodes cannot be
    below nodes."""
    gang: Literal["", "volcano", "coscheduling"] = ""
    """The gang scheduler to use: volcano or coscheduling. It places minNodes pods and the spares all together, or none
    of them."""
    volcano_queue: ObjectName | None = None
    """With gang: volcano, the Queue of the job's PodGroup. Default: Volcano's queue named default."""


class JobSpec(Section):
    image: Text | None = None
    """Any image with python3 (3.10 or later) and, for a PyTorch script or module, torch 2.6 or later. Default: the
    chart's trainer image."""
    script: Text | None = None
    """A Python file to run on every worker. Set exactly one of script, module and command."""
    module: Text | None = None
    """A Python module to run on every worker, as with python -m."""
    command: Annotated[list[Argument], Field(min_length=1, max_length=256)] | None = None
    """A program to run once on every node, exactly as given, in place of a script or module. It gets torchrun's PET_*
    variables, and MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK. The last two count nodes, not workers."""
    framework: Literal["pytorch", "tensorflow"] = "pytorch"
    """pytorch or tensorflow. With tensorflow each node runs one worker, which gets TF_CONFIG in place of torchrun's
    variables, and the job needs no torch."""
    args: Annotated[list[Argument], Field(max_length=256)] = []
    """Arguments for the script, module or command. They reach it exactly as written."""
    env: Annotated[list[EnvVar], Field(max_length=256)] = []
    """Environment variables, as in a container."""
    code: Code | None = None
    """Files to put into the workers' working directory, so that a change to the code needs no new image."""
    nodes: NodeCount = 1
    """How many pods train together. In these fields a node is one such pod, and the machine that it runs on is a
    cluster node. kubectl scale changes this number."""
    min_nodes: NodeCount | None = None
    """The fewest nodes with which the job keeps training while others are missing. Default: nodes."""
    spares: Annotated[int, Field(ge=0, le=MAX_SPARES)] = 0
    """How many extra pods wait, with torch imported, to take a lost node's place at once. Each holds a node's
    resources, and counts in quotas and gangs."""
    preflight: bool | None = None
    """Run node checks: test each new pod before it trains, and test a pod again after a fault that its machine may have
    caused. A pod that is broken, computes wrongly or is far slower than its peers is replaced. This needs a PyTorch
    script or module. Default: true if there are spares."""
    gpus_per_node: Annotated[int, Field(ge=0, le=MAX_WORKERS)] = 0
    """GPUs for each pod. With 0 the job trains on CPUs."""
    gpu_resource_name: Text = "nvidia.com/gpu"
    """The extended resource that stands for a GPU, and the key of the taint that GPU pods tolerate."""
    workers_per_node: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """How many workers, which are the training processes, each pod runs. Default: gpusPerNode, or 1 without GPUs.
    Always 1 with tensorflow."""
    resources: dict[str, Any] = {}
    """Requests and limits of the trainer container, as in a container. GPUs go under gpusPerNode."""
    warm_start: bool = True
    """Start workers faster, by forking them from a process that has already imported torch and run the script's leading
    imports. Set it to false for a script that must set something before torch is imported: every start then uses new
    interpreters. TensorFlow is imported anew either way."""
    protect: Literal["auto", "off"] = "auto"
    """What ddpjob sets up by itself in a script or module. With auto, it seeds each worker, watches its optimizer
    steps, and makes Hugging Face's Trainer and Lightning resume exactly. With "off" (in quotes, or YAML reads it as
    false) it does none of that. A script's own calls to ddpjob work either way."""
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    """Where and how often the job saves."""
    failure_policy: FailurePolicy = FailurePolicy()
    """When the job restarts, and when it gives up."""
    scheduling: Scheduling = Scheduling()
    """Queues and gang schedulers."""
    active_deadline_seconds: Count = 0
    """How long the job may be active. After that it saves and fails. Time in a queue or suspended does not count. 0
    turns the limit off."""
    ttl_seconds_after_finished: Count | None = None
    """Delete the job and its pods this long after it has succeeded or failed. Default: never."""
    suspend: bool = False
    """With true the job stops between two steps, saves and frees its pods. With false again it resumes."""
    pod_template: dict[str, Any] = {}
    """A pod template's metadata and spec, which the operator merges into every pod. Lists such as containers, volumes
    and env are merged by name. The container named trainer is the one that runs the job."""

    @property
    def entry(self) -> Literal["script", "module", "command"]:
        return "script" if self.script else "module" if self.module else "command"

    @property
    def program(self) -> list[str]:
        """The script, module or executable, and all its arguments."""
        return [*(self.command or [self.script or self.module or ""]), *self.args]

    @property
    def workers(self) -> int:
        return 1 if self.framework == "tensorflow" else self.workers_per_node or self.gpus_per_node or 1

    @property
    def fewest_nodes(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def pods(self) -> int:
        return self.nodes + self.spares

    @property
    def checks_nodes(self) -> bool:
        return self.spares > 0 if self.preflight is None else self.preflight


# All other fields are fixed once the job exists, so that a replaced pod runs what its peers run.
MUTABLE_FIELDS = (
    "nodes",
    "minNodes",
    "spares",
    "preflight",
    "suspend",
    "failurePolicy",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
)


@dataclass(frozen=True)
class Rule:
    """A rule across fields: in CEL for the API server and in Python for `ddpjob run`, with one message."""

    field: str
    message: str
    cel: str
    holds: Callable[[JobSpec], bool]


_LEAVES_VOLUME = "^/|(^|/)[.][.](/|$)"


def _stays_on_volume(field: str, read: Callable[[CheckpointPolicy], str | None]) -> Rule:
    return Rule(
        f"checkpoint.{field}",
        "must stay on the volume: give a relative path without '..'",
        f"!has(self.checkpoint.{field}) || !self.checkpoint.{field}.matches('{_LEAVES_VOLUME}')",
        lambda spec: not re.search(_LEAVES_VOLUME, read(spec.checkpoint) or ""),
    )


RULES = (
    Rule(
        "",
        "set exactly one of script, module and command",
        "[has(self.script), has(self.module), has(self.command)].exists_one(given, given)",
        lambda spec: sum(entry is not None for entry in (spec.script, spec.module, spec.command)) == 1,
    ),
    Rule(
        "minNodes",
        "must not be above nodes: lower minNodes first",
        "!has(self.minNodes) || self.minNodes <= self.nodes",
        lambda spec: spec.fewest_nodes <= spec.nodes,
    ),
    Rule(
        "scheduling.queue",
        "cannot go with minNodes below nodes, since Kueue admits a group of a fixed size: remove one of them",
        "self.scheduling.queue == '' || !has(self.minNodes) || self.minNodes >= self.nodes",
        lambda spec: not spec.scheduling.queue or spec.fewest_nodes >= spec.nodes,
    ),
    Rule(
        "scheduling.volcanoQueue",
        "is read only by Volcano: set scheduling.gang to volcano, or use scheduling.queue for Kueue",
        "!has(self.scheduling.volcanoQueue) || self.scheduling.gang == 'volcano'",
        lambda spec: spec.scheduling.volcano_queue is None or spec.scheduling.gang == "volcano",
    ),
    Rule(
        "workersPerNode",
        "must be 1 with framework tensorflow, where one worker takes all of a node's GPUs: remove it, or raise nodes",
        "self.framework != 'tensorflow' || !has(self.workersPerNode) || self.workersPerNode == 1",
        lambda spec: spec.framework != "tensorflow" or spec.workers_per_node in (None, 1),
    ),
    Rule(
        "preflight",
        "needs a PyTorch script or module, since the checks run in torch: remove it",
        "!has(self.preflight) || !self.preflight || (self.framework == 'pytorch' && !has(self.command))",
        lambda spec: not spec.preflight or (spec.framework == "pytorch" and spec.command is None),
    ),
    Rule(
        "checkpoint.uri",
        "must be s3://bucket/folder, gs://bucket/folder or az://container/folder. Keys and an endpoint go into the "
        "Secret of checkpoint.secretName",
        f"!has(self.checkpoint.uri) || self.checkpoint.uri.matches(r'{URI}')",
        lambda spec: spec.checkpoint.uri is None or bool(re.fullmatch(URI, spec.checkpoint.uri)),
    ),
    Rule(
        "checkpoint.uri",
        "cannot go with checkpoint.claimName, since a job has one output folder: remove one of them",
        "!has(self.checkpoint.uri) || !has(self.checkpoint.claimName)",
        lambda spec: spec.checkpoint.uri is None or spec.checkpoint.claim_name is None,
    ),
    Rule(
        "failurePolicy.maxRestarts",
        f"must be {MAX_RESTARTS_IN_WINDOW} at most with restartWindowSeconds: lower it, and shorten the window",
        f"!has(self.failurePolicy.restartWindowSeconds) || self.failurePolicy.maxRestarts <= {MAX_RESTARTS_IN_WINDOW}",
        lambda spec: (
            spec.failure_policy.restart_window_seconds is None
            or spec.failure_policy.max_restarts <= MAX_RESTARTS_IN_WINDOW
        ),
    ),
    _stays_on_volume("path", lambda checkpoint: checkpoint.path),
    _stays_on_volume("initFrom", lambda checkpoint: checkpoint.init_from),
)
