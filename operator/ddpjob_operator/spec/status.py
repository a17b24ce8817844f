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
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, for a person."""
    last_transition_time: datetime
    """When `status` last changed."""


class ProgressRecord(Record):
    step: int
    """Finished steps, with those of the script's earlier runs."""
    epoch: int
    """Finished epochs."""
    metrics: dict[str, Any]
    """The last values given to run.report, each from the lowest rank that gave one. NaN and infinity are strings."""
    total_steps: int | None = None
    """The step at which the script's current loop will end, where that is known."""
    steps_per_second: float | None = None
    """Over the last ten seconds, or the last step if that took longer."""


class CheckpointRecord(Record):
    step: int
    """The step that it holds, counted as in `progress`."""
    path: str
    """Its folder on the volume."""


class FailureRecord(Record):
    reason: str
    """WorkerCrashed, OOMKilled, CUDAOutOfMemory, NCCLError, ECCError, Hung, Preempted, PodLost, NodeLost,
    DiskLimitExceeded, AgentCrashed or SetupFailed."""
    summary: str
    """What happened, in one line."""
    message: str
    """The end of the traceback, or what else is known."""
    attempt: int = 0
    """The attempt that it ended."""
    time: datetime | None = None
    """When that attempt ended."""
    rank: int | None = None
    """The rank that failed first."""
    pod: str | None = None
    """Its pod."""
    node: str | None = None
    """The cluster node of that pod."""
    exit_code: int | None = None
    """The process's exit code. A signal counts as 128 plus its number."""
    cut_off: str | None = None
    """The ranks that then failed for a broken connection, as in "ranks 0, 2-7". Their tracebacks are in `logs/`."""


class BreakpointRecord(Record):
    rank: int
    """The rank."""
    place: str
    """The file and the line, and the exception if one has opened the debugger."""


class Goodput(Record):
    ratio: float = 0.0
    """usefulSeconds over wallSeconds."""
    wall_seconds: float = 0.0
    """The sum of the six parts: the time that the job has been active, up to rank 0's last report."""
    useful_seconds: float = 0.0
    """Steps that were done for the first time, and the script's own work between and after them."""
    startup_seconds: float = 0.0
    """Up to the training loop, at the first start and after a suspension, and the exit of the workers."""
    data_seconds: float = 0.0
    """Rank 0 waited for its training loader."""
    snapshot_seconds: float = 0.0
    """Rank 0 took snapshots, or waited for a commit."""
    recovery_seconds: float = 0.0
    """From the last progress before a fault or a resize, until the next attempt was in its loop."""
    repeated_seconds: float = 0.0
    """Steps that an earlier attempt had done already."""

    def parts(self) -> dict[str, float]:
        """Seconds by the name that metrics and reports use, the useful ones first."""
        names = (field.removesuffix("_seconds") for field in Goodput.model_fields if field.endswith("_seconds"))
        return {name: getattr(self, f"{name}_seconds") for name in names if name != "wall"}


class Straggler(Record):
    rank: int
    """The rank."""
    pod: str
    """Its pod."""
    node: str | None = None
    """The cluster node of that pod."""
    slowdown: float
    """Its own time for a step, over that of the median rank."""


class Spare(Record):
    pod: str
    """Its pod."""
    node: str | None = None
    """The cluster node of that pod."""
    ready: bool
    """It could take a node's place at once."""
    message: str | None = None
    """Why it could not."""


class AttemptSummary(Record):
    attempt: int
    """Its number."""
    nodes: int
    """Its size."""
    start_time: datetime
    """When it was opened."""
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
    """Skipped: it trains with no check passed. It cannot run one, has trained already, or is slow and was kept."""
    message: str | None = None
    """Why it has failed."""
    product_seconds: float | None = None
    """Its best time for the matrix product."""
    all_reduce_seconds: float | None = None
    """Its best time for the all-reduce."""
    own_findings: int = 0
    """How often its product has failed or was slow, since it last passed."""
    link_findings: int = 0
    """The same for its all-reduce."""
    partners: list[str] = []
    """The other pods in the last of those."""


class CheckGroup(Record):
    pods: list[str]
    """They do one all-reduce together."""
    address: str
    """The first pod's IP address."""
    port: int
    """Where they meet, on that pod."""


class FailedCheck(Record):
    pod: str
    """The pod."""
    node: str | None = None
    """The cluster node of that pod."""
    message: str
    """What the check has found."""
    time: datetime
    """When."""


class PodRecord(Record):
    name: str
    """Stored before the pod is created, so that no operator creates it twice."""
    since: datetime
    """When the name was chosen."""
    seen: bool = False
    """The pod has existed. If it is missing, it was deleted."""
    ready_since: datetime | None = None
    """When its agent could first have started workers."""
    failed_starts: int = 0
    """How many of its predecessors in a row ended before they trained."""
    spare: bool | None = None
    """It waits to take a node's place."""
    index: int | None = None
    """The number in its name and its label, which it keeps when it changes places. Default: its place in the list."""
    dropped: str | None = None
    """Why it is being deleted. Kueue takes a successor only once it has ended."""
    check: CheckRecord | None = None
    """Set once it is ready, in a job with node checks."""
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
    """How both the operator and another member have lost it."""
    finished: bool = False
    """All its workers have succeeded."""
    loss: FailureRecord | None = None
    """Why it is leaving the attempt, or has left."""
    gone: bool = False
    """Nothing more is awaited from it."""


class Ending(Record):
    step: Literal["stop", "blame", "dump", "kill"]
    """stop: saving at a planned stop. blame: waiting to hear the cause. dump: taking stacks. kill: ending workers."""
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
    """When it last did."""


class AttemptRecord(Record):
    members: list[Member]
    """In rank order."""
    master_port: int
    """Where the workers meet, on the first member."""
    start_time: datetime
    """When it was opened."""
    ending: Ending | None = None
    """Set once it is being ended."""
    goodput_before: Goodput | None = None
    """The job's time up to the opening. Rank 0's report of this attempt is added to it."""
    recovers: bool = False
    """Its start is part of a recovery."""


class RepeatedError(Record):
    step: int
    """The steps that the rank had finished."""
    traceback: str
    """A hash of its frames and of its class."""
    times: int
    """How often it has come, with no other exception in between."""


class Recovery(Record):
    furthest_step: int = 0
    """The furthest step that an ended attempt reached."""
    only_watched: bool = False
    """The steps in `progress` are counted by the observer, and say nothing about where an attempt resumes."""
    setbacks: int = 0
    """Faults since the last new step. They set the back-off."""
    crashes: int = 0
    """Crashes in a row without a new step."""
    restart_times: list[datetime] = []
    """Of the last 100 restarts that count, for restartWindowSeconds."""
    first_crash: FailureRecord | None = None
    """The first of the crashes in a row."""
    repeated_error: RepeatedError | None = None
    """The last exception."""
    unexplained: FailureRecord | None = None
    """The loss of a pod whose end Kubernetes has not reported yet."""
    not_before: datetime | None = None
    """The end of the back-off."""
    node_faults: dict[str, int] = {}
    """Faults by cluster node. New pods prefer nodes with fewer than two."""
    seconds_before: float | None = None
    """goodput.recoverySeconds before the recovery that is under way."""


class Clock(Record):
    first_active: datetime | None = None
    """When the job's time began to count, which is before its pods started."""
    active_seconds: float = 0.0
    """Time toward activeDeadlineSeconds, before activeSince."""
    active_since: datetime | None = None
    """Unset while the job is queued, suspended or finished."""
    waiting_since: datetime | None = None
    """When the wait for the next attempt began, for startTimeoutSeconds."""
    storage_wait_since: datetime | None = None
    """When storage began to hold the job up, for storageTimeoutSeconds."""


class Images(Record):
    trainer: str
    """What the trainer container runs: by digest, once a pod has pulled it from a registry."""
    agent: str | None = None
    """Where the init container copies the agent from. Unset for the chart's trainer image, which has it."""


class JobStatus(Record):
    phase: Phase = "Pending"
    """Pending, Running, Restarting, Suspended, Succeeded or Failed. The last two are final."""
    reason: str = "Starting"
    """Why the job is in that phase, in one word."""
    message: str = ""
    """Why the job is in that phase, for a person."""
    conditions: list[Condition] = []
    """Standard conditions, as for kubectl wait --for=condition=Succeeded."""
    observed_generation: int = 0
    """The generation of the spec that this status answers."""
    attempt: int = 0
    """The number of the current or last attempt, from 1."""
    restarts: int = 0
    """Restarts that count toward maxRestarts, also those that have left restartWindowSeconds."""
    nodes: int = 0
    """Nodes in the current attempt."""
    spares: list[Spare] | None = None
    """The spare pods, and whether each is ready."""
    failed_checks: list[FailedCheck] | None = None
    """The last 8 pods that have failed a node check, oldest first."""
    output_path: str = ""
    """The job's output folder on the volume."""
    start_time: datetime | None = None
    """When the first attempt was opened."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    protection: Literal["Exact", "Watched", "None"] | None = None
    """Exact: a fault does not change the result. Watched: steps and stalls are seen, but a fault may change the result.
    None: the job is only restarted."""
    protection_reason: str | None = None
    """Why that is so."""
    progress: ProgressRecord | None = None
    """How far training is. Unset while `protection` is None."""
    last_checkpoint: CheckpointRecord | None = None
    """The newest checkpoint on the volume. Needs the library."""
    last_checkpoint_time: datetime | None = None
    """When the operator heard of that checkpoint."""
    last_failure: FailureRecord | None = None
    """The first cause of the last fault."""
    attempts: list[AttemptSummary] = []
    """The last 20 attempts, oldest first."""
    restarts_by_reason: dict[str, int] = {}
    """How often an attempt was followed by another, by the reason of its end, whether that counted or not."""
    goodput: Goodput | None = None
    """Where the job's time has gone. Time in a queue or suspended is left out. Needs the library."""
    last_recovery_seconds: float | None = None
    """What the last fault or resize added to goodput.recoverySeconds."""
    stragglers: list[Straggler] = []
    """Up to 8 ranks that are steadily slower than the others, slowest first."""
    breakpoints: list[BreakpointRecord] | None = None
    """Up to 16 ranks that wait in the debugger."""
    initial_nodes: int | None = None
    """`nodes` at the first attempt, which fixes the default global batch."""
    images: Images | None = None
    """The images that the job started with."""
    pods: list[PodRecord] = []
    """The operator's own: the pod for each node in rank order, and then the spares."""
    pods_named: int = 0
    """The operator's own: how many pod names the job has used."""
    pod_group: str | None = None
    """The operator's own: the Kueue pod group of those pods."""
    check_rounds: int | None = None
    """The operator's own: how many rounds of node checks have begun."""
    check_groups: list[CheckGroup] | None = None
    """The operator's own: the pods in the round that is open."""
    clock: Clock = Clock()
    """The operator's own: what the time limits count."""
    current_attempt: AttemptRecord | None = None
    """The operator's own: the attempt that is open."""
    recovery: Recovery = Recovery()
    """The operator's own: what the failure rules remember."""

    @property
    def is_final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def as_text(self) -> str:
        """What status.json holds."""
        return json.dumps(self.as_json(), indent=2)
