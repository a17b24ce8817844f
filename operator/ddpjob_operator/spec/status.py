"""The model of a DDPJob's `status`, which the operator writes.

Beside what it tells the user, the status holds all that a restarted operator needs to carry the job on.
"""

import json
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Phase = Literal["Pending", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]
PlannedStop = Literal["Resizing", "Suspending", "PodLeaving", "DeadlineExceeded", "StorageTimeout"]


def parse_time(text: str) -> datetime:
    """As Kubernetes writes it. Python 3.10 does not know the Z."""
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


class Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, use_attribute_docstrings=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Condition(Record):
    type: str
    """Running, Suspended, Succeeded, Failed, CheckpointsWritten or Stalled."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why the condition has that status, in one word."""
    message: str
    """Why the condition has that status, in a sentence."""
    last_transition_time: datetime
    """When `status` last changed."""


class ProgressRecord(Record):
    step: int
    """How many steps have finished. If the script trains several times in a row, the earlier runs' steps are
    included."""
    epoch: int
    """Finished epochs."""
    metrics: dict[str, Any]
    """The last value of each metric that the script gave to run.report, from the lowest rank that gave one. NaN and
    infinity are written as strings."""
    total_steps: int | None = None
    """The step at which the script's current loop will end, where that is known."""
    steps_per_second: float | None = None
    """The pace of training over the last ten seconds, or over the last step if that took longer."""


class CheckpointRecord(Record):
    step: int
    """The step whose state the checkpoint holds, counted as in `progress`."""
    path: str
    """The checkpoint's folder, in the same form as outputPath."""


class FailureRecord(Record):
    reason: str
    """WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted, PodLost, NodeLost,
    DiskLimitExceeded, AgentCrashed or SetupFailed."""
    summary: str
    """What happened, in one line."""
    message: str
    """The end of the traceback, or what else is known."""
    attempt: int = 0
    """The number of the attempt that the fault ended."""
    time: datetime | None = None
    """When that attempt ended."""
    rank: int | None = None
    """The rank that failed first."""
    pod: str | None = None
    """The pod in which the fault happened."""
    node: str | None = None
    """The cluster node of that pod."""
    exit_code: int | None = None
    """The process's exit code. A signal counts as 128 plus its number."""
    cut_off: str | None = None
    """The other ranks that failed afterwards because their connection broke, as in "ranks 0, 2-7". Their tracebacks are
    under `logs/` in the output folder."""


class BreakpointRecord(Record):
    rank: int
    """The rank that waits."""
    place: str
    """The file and the line at which it waits, and the exception if one has opened the debugger."""


class Goodput(Record):
    ratio: float = 0.0
    """The share of the job's time that was useful: usefulSeconds divided by wallSeconds."""
    wall_seconds: float = 0.0
    """The time that the job has been active, up to rank 0's last report. It is the sum of the six other times."""
    useful_seconds: float = 0.0
    """Time in steps that were done for the first time, and in the script's own work between and after them."""
    startup_seconds: float = 0.0
    """Time until the training loop began, at the first start and after a suspension, and for the workers to exit."""
    data_seconds: float = 0.0
    """Time that rank 0 waited for its training data loader."""
    snapshot_seconds: float = 0.0
    """Time that rank 0 spent copying the training state to memory, or waiting for a checkpoint to be written."""
    recovery_seconds: float = 0.0
    """Time from the last progress before a fault or a resize, until the next attempt was in its training loop."""
    repeated_seconds: float = 0.0
    """Time in steps that an earlier attempt had already done."""

    def parts(self) -> dict[str, float]:
        """Seconds by the name that metrics and reports use, the useful ones first."""
        names = (field.removesuffix("_seconds") for field in Goodput.model_fields if field.endswith("_seconds"))
        return {name: getattr(self, f"{name}_seconds") for name in names if name != "wall"}


class Straggler(Record):
    rank: int
    """The slow rank."""
    pod: str
    """Its pod."""
    node: str | None = None
    """The cluster node of that pod."""
    slowdown: float
    """The time that the rank's own work takes in a step, divided by that of the median rank."""


class Spare(Record):
    pod: str
    """The spare pod's name."""
    node: str | None = None
    """The cluster node of that pod."""
    ready: bool
    """Whether the spare could take a node's place at once."""
    message: str | None = None
    """Why the spare is not ready."""


class AttemptSummary(Record):
    attempt: int
    """The attempt's number."""
    nodes: int
    """How many nodes took part."""
    start_time: datetime
    """When the operator started the attempt."""
    end_time: datetime | None = None
    """When its last worker was gone."""
    first_step: int | None = None
    """The step that it resumed at."""
    last_step: int | None = None
    """The step that it had reached when it ended."""
    reason: str | None = None
    """Why it ended: Succeeded, a reason of lastFailure, or Suspending, Resizing, PodLeaving, DeadlineExceeded or
    StorageTimeout."""
    summary: str | None = None
    """The fault that ended it, in one line."""


class CheckRecord(Record):
    state: Literal["Due", "Passed", "Failed", "Skipped"]
    """Due, Passed, Failed or Skipped. A skipped pod trains without having passed, because it cannot run a check, has
    trained already, or is slow and was kept."""
    message: str | None = None
    """Why it has failed."""
    product_seconds: float | None = None
    """Its best time for the matrix product."""
    all_reduce_seconds: float | None = None
    """Its best time for the all-reduce."""
    own_findings: int = 0
    """How often the pod's matrix product has failed or was slow, since it last passed a check."""
    link_findings: int = 0
    """How often the pod's all-reduce has failed or was slow, since it last passed a check."""
    partners: list[str] = []
    """The other pods in its last all-reduce that failed or was slow."""


class CheckGroup(Record):
    pods: list[str]
    """The pods that run one all-reduce together."""
    address: str
    """The first pod's IP address."""
    port: int
    """The port on the first pod at which the group meets."""


class FailedCheck(Record):
    pod: str
    """The pod that failed the check."""
    node: str | None = None
    """The cluster node of that pod."""
    message: str
    """What the check has found."""
    time: datetime
    """When the pod failed the check."""


class PodRecord(Record):
    name: str
    """The pod's name. It is stored before the pod is created, so that a restarted operator does not create it twice."""
    since: datetime
    """When the name was chosen."""
    seen: bool = False
    """Whether the operator has seen the pod exist. If so and the pod is missing, it was deleted."""
    ready_since: datetime | None = None
    """When its agent could first have started workers."""
    failed_starts: int = 0
    """How many pods in a row in this place, before this one, ended before they trained."""
    spare: bool | None = None
    """Whether the pod is a spare, which waits to take a node's place."""
    index: int | None = None
    """The number in its name and its label, which it keeps when it changes places. Default: its place in the list."""
    dropped: str | None = None
    """Why the pod is being deleted. It stays in the list until it has ended, since Kueue admits no replacement
    before."""
    check: CheckRecord | None = None
    """The pod's node check. In a job with such checks, it is set once the pod is ready."""
    failed_checks: int | None = None
    """How many pods in a row have failed their check in its place."""


class Member(Record):
    pod: str
    """The pod's name."""
    address: str
    """Its IP address."""
    port: int | None = None
    """Where its worker listens, in a tensorflow job."""
    echo_port: int | None = None
    """Where its agent answers its neighbours' pings."""
    node: str | None = None
    """The cluster node that it runs on."""
    missed: Literal["closed", "unanswered"] | None = None
    """Set when both the operator and another pod have lost contact with this one: it has closed its connections, or
    leaves them unanswered."""
    finished: bool = False
    """Whether all the pod's workers have succeeded."""
    loss: FailureRecord | None = None
    """Why it is leaving the attempt, or has left."""
    gone: bool = False
    """Whether the operator has stopped waiting for anything more from this pod."""


class Ending(Record):
    step: Literal["stop", "blame", "dump", "kill"]
    """How far the ending is. stop: the workers save for a planned stop. blame: the operator waits to hear a fault's
    cause. dump: the agents take stacks. kill: the agents kill the workers."""
    since: datetime
    """When that began."""
    planned: PlannedStop | None = None
    """The reason for a planned stop."""
    saver: str | None = None
    """The pod that saves at a planned stop."""
    problem: str | None = None
    """For StorageTimeout, what the job has waited for."""
    kill_checks: int = 0
    """How often, at least 10 s apart, the operator has found the kill unfinished."""
    checked: datetime | None = None
    """When the operator last found the kill unfinished."""


class AttemptRecord(Record):
    members: list[Member]
    """The pods that take part in the attempt, in rank order."""
    master_port: int
    """The port on the first member at which the workers meet."""
    start_time: datetime
    """When it was opened."""
    ending: Ending | None = None
    """Set once the operator has begun to end the attempt."""
    goodput_before: Goodput | None = None
    """The job's goodput when the attempt started. Rank 0's report of this attempt is added to it."""
    recovers: bool = False
    """Whether the attempt's start counts as recovery time in the goodput, and not as start-up."""


class RepeatedError(Record):
    step: int
    """The steps that the rank had finished."""
    traceback: str
    """A hash of the exception's stack frames and of its class."""
    times: int
    """How often it has come, with no other exception in between."""


class Recovery(Record):
    furthest_step: int = 0
    """The furthest step that an ended attempt reached."""
    only_watched: bool = False
    """Whether ddpjob only counts the script's optimizer steps, and saves none of its state. The steps in `progress`
    then say nothing about where an attempt resumes."""
    setbacks: int = 0
    """How many faults have come since the job last reached a new step. The back-off grows with this number."""
    crashes: int = 0
    """Crashes in a row without a new step."""
    restart_times: list[datetime] = []
    """The times of the last 100 restarts that count toward maxRestarts, for restartWindowSeconds."""
    first_crash: FailureRecord | None = None
    """The first of the crashes in a row."""
    repeated_error: RepeatedError | None = None
    """The last exception."""
    unexplained: FailureRecord | None = None
    """The loss of a pod whose end Kubernetes has not reported yet."""
    not_before: datetime | None = None
    """When the back-off ends, and the next attempt may start."""
    node_faults: dict[str, int] = {}
    """Faults by cluster node. New pods prefer nodes with fewer than two."""
    seconds_before: float | None = None
    """goodput.recoverySeconds before the recovery that is under way."""


class Clock(Record):
    first_active: datetime | None = None
    """When the job's time began to count, which is before its pods started."""
    active_seconds: float = 0.0
    """The time that had counted toward activeDeadlineSeconds before activeSince."""
    active_since: datetime | None = None
    """When the job last became active. Unset while it is queued, suspended or finished."""
    waiting_since: datetime | None = None
    """When the wait for the next attempt began, for startTimeoutSeconds."""
    storage_wait_since: datetime | None = None
    """When storage began to hold the job up, for storageTimeoutSeconds."""


class Images(Record):
    trainer: str
    """The image of the trainer container. Once a pod has pulled it from a registry, it is pinned by its digest."""
    agent: str | None = None
    """The image from which an init container copies the agent, which is ddpjob's process in each pod. Unset with the
    chart's trainer image, which already has the agent."""


class JobStatus(Record):
    phase: Phase = "Pending"
    """Pending, Running, Restarting, Suspended, Succeeded or Failed. The last two are final."""
    reason: str = "Starting"
    """Why the job is in that phase, in one word."""
    message: str = ""
    """Why the job is in that phase, in a sentence."""
    conditions: list[Condition] = []
    """Standard conditions, as for kubectl wait --for=condition=Succeeded."""
    observed_generation: int = 0
    """The metadata.generation of the spec that this status reflects."""
    attempt: int = 0
    """The number of the current or last attempt, from 1. An attempt is one start of all the workers, and lasts until
    they finish or are stopped."""
    restarts: int = 0
    """How many restarts have counted toward maxRestarts. This includes those that are now older than
    restartWindowSeconds."""
    nodes: int = 0
    """How many nodes take part in the current attempt."""
    spares: list[Spare] | None = None
    """The spare pods, and whether each is ready."""
    failed_checks: list[FailedCheck] | None = None
    """The last 8 pods that have failed a node check (see spec.preflight), oldest first."""
    output_path: str = ""
    """The job's output folder, which holds its checkpoints, logs and results: a path relative to the volume, a bucket's
    URI, or for a local run a path on that machine."""
    start_time: datetime | None = None
    """When the operator started the first attempt."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    protection: Literal["Exact", "Watched", "None"] | None = None
    """What a fault does to the job's result. Exact: a fault does not change it. Watched: ddpjob sees the job's steps
    and stalls, but a fault may change the result. None: ddpjob sees no steps, and only restarts the job."""
    protection_reason: str | None = None
    """Why the job has that level of protection."""
    progress: ProgressRecord | None = None
    """How far training is. Unset while `protection` is None."""
    last_checkpoint: CheckpointRecord | None = None
    """The newest checkpoint that ddpjob has written. Unset for a script whose state ddpjob does not save."""
    last_checkpoint_time: datetime | None = None
    """When the operator heard of that checkpoint."""
    last_failure: FailureRecord | None = None
    """The job's last fault. When one rank dies the others crash too, so this describes what failed first."""
    attempts: list[AttemptSummary] = []
    """The last 20 attempts, oldest first."""
    restarts_by_reason: dict[str, int] = {}
    """How often the workers were started again, by the reason why the attempt before had ended. It includes restarts
    that do not count toward maxRestarts."""
    goodput: Goodput | None = None
    """How the job's time splits into useful training and overhead. Time in a queue or suspended is left out. Unset for
    a script whose state ddpjob does not save."""
    last_recovery_seconds: float | None = None
    """How long the recovery from the last fault or resize took, as counted in goodput.recoverySeconds."""
    stragglers: list[Straggler] = []
    """Up to 8 ranks that are steadily slower than the others, slowest first."""
    breakpoints: list[BreakpointRecord] | None = None
    """Up to 16 ranks that wait in the debugger."""
    initial_nodes: int | None = None
    """The value of spec.nodes at the first attempt. ddpjob.init computes its default global batch size from it, so that
    a resize does not change that size."""
    images: Images | None = None
    """The images that the job started with. A replaced pod runs the same ones."""
    pods: list[PodRecord] = []
    """The operator's own record of the job's pods: one for each node in rank order, and then the spares."""
    pods_named: int = 0
    """The operator's own count of the pod names that the job has used."""
    pod_group: str | None = None
    """The operator's own record of the Kueue pod group that the job's pods belong to."""
    check_rounds: int | None = None
    """The operator's own count of the rounds of node checks that have begun."""
    check_groups: list[CheckGroup] | None = None
    """The operator's own record of which pods are checked together in the current round of node checks."""
    clock: Clock = Clock()
    """The operator's own record of the times that count toward the job's time limits."""
    current_attempt: AttemptRecord | None = None
    """The operator's own record of the attempt that is under way."""
    recovery: Recovery = Recovery()
    """The operator's own record of past faults, from which it decides on back-off and on giving up."""

    @property
    def is_final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def as_text(self) -> str:
        """What status.json holds."""
        return json.dumps(self.as_json(), indent=2)
