"""Keeps the parts of the status that only inform: progress, the last checkpoint, conditions, and why a job waits."""

import math
import posixpath
from typing import Literal

from ddpjob.wire.protocol import MAX_REPORTED_NAMES, AgentState
from ddpjob_operator.lifecycle import roster, timers
from ddpjob_operator.lifecycle.situation import Cause, Event, Situation
from ddpjob_operator.spec.status import CheckpointRecord, Condition, JobStatus, ProgressRecord

_CHECKPOINTS = "CheckpointsWritten"


def note_progress(situation: Situation) -> None:
    reported = [report.progress for report in situation.reports() if report.progress]
    if not reported:
        return
    metrics = dict(situation.status.progress.metrics) if situation.status.progress else {}
    for progress in reversed(reported):
        for name, value in progress.metrics.items():
            if name in metrics or len(metrics) < MAX_REPORTED_NAMES:
                metrics[name] = value if math.isfinite(value) else str(value)
    first = reported[0]
    situation.status.recovery.only_watched = first.only_watched
    situation.status.progress = ProgressRecord(
        step=first.step,
        epoch=first.epoch,
        metrics=metrics,
        total_steps=first.total_steps,
        steps_per_second=float(f"{1 / first.step_seconds:.4g}") if first.step_seconds else None,
    )


def note_checkpoints(situation: Situation) -> None:
    status = situation.status
    agents = [node.agent for node in situation.nodes.values() if node.agent]
    for checkpoint in (agent.checkpoint for agent in agents if agent.checkpoint):
        if status.last_checkpoint is None or checkpoint.step > status.last_checkpoint.step:
            path = posixpath.join(status.output_path, checkpoint.path)
            status.last_checkpoint = CheckpointRecord(step=checkpoint.step, path=path)
            status.last_checkpoint_time = situation.time
    # Without shards, rank 0's node does the regular commits. Another's old refusal would never be cleared.
    first = situation.report_of(situation.members[0]) if situation.members else None
    at_work = situation.agents_at_work()
    troubled = [
        agent
        for agent in at_work
        if agent.has_shards or agent.volume != "answers" or has_newest_state(situation, agent)
    ]
    if problem := next(filter(None, (agent.checkpoint_problem for agent in (first, *troubled) if agent)), None):
        if set_condition(situation, _CHECKPOINTS, False, "CheckpointFailed", problem):
            situation.events.append(Event("CheckpointFailed", problem, warning=True))
    elif first is not None and first.checkpoint is not None:
        set_condition(situation, _CHECKPOINTS, True, "Committed", "the last commit succeeded")
    elif first is not None and _commits_fail(status):
        set_condition(situation, _CHECKPOINTS, True, "ProblemGone", "storage reports no problem any more")


def _commits_fail(status: JobStatus) -> bool:
    return any((each.type, each.status) == (_CHECKPOINTS, "False") for each in status.conditions)


def has_newest_state(situation: Situation, agent: AgentState) -> bool:
    """The volume has refused the agent's snapshot, and no other node has committed that step."""
    last = situation.status.last_checkpoint
    return agent.unsaved_step is not None and (last is None or last.step < agent.unsaved_step)


def what_is_lost(status: JobStatus) -> str | None:
    """For a job that has stopped while its commits were failing."""
    progress, last = status.progress, status.last_checkpoint
    if not _commits_fail(status) or progress is None or status.recovery.only_watched:
        return None
    if last is not None and last.step >= progress.step:
        return None
    start = f"goes back to step {last.step}" if last else "starts where this job did"
    return f"step {progress.step} has no checkpoint, so a resume {start}"


def attempt_in_words(situation: Situation) -> str:
    return f"attempt {situation.status.attempt} runs on {situation.status.nodes} of {situation.spec.nodes} node(s)"


def explain_wait(situation: Situation, obstacle: Cause | None) -> None:
    status = situation.status
    nodes = [situation.nodes.get(record.name) for record in situation.seats]
    ready = sum(map(roster.is_ready, nodes))
    stuck = [
        Cause(node.cause.reason, f"{node.name}: {node.cause.message}")
        for node in nodes
        if node and node.cause and (node.agent is None or node.ended)
    ]
    phase: Literal["Restarting", "Pending"] = "Restarting" if status.phase == "Restarting" else "Pending"
    verdict = ""
    if obstacle is not None and obstacle.reason == "Queued":  # it is outdated once the pods are let in
        verdict, obstacle = f": {obstacle.message}", None
    if obstacle is None and timers.is_queued(situation):
        scheduling = situation.spec.scheduling
        where = f"the queue {scheduling.queue}" if scheduling.queue else scheduling.gang or "a scheduling gate"
        situation.enter(phase, "Queued", f"the pods are waiting for {where}{verdict}")
    elif cause := obstacle or next(iter(stuck), None):
        if (status.reason, status.message) != cause[:2]:
            situation.events.append(Event(cause.reason, cause.message, warning=True))
        situation.enter(phase, cause.reason, cause.message)
    elif checked := sum(roster.is_being_checked(situation, record) for record in situation.seats):
        situation.enter(phase, "Checking", f"{checked} of {situation.spec.nodes} pod(s) are being checked")
    elif ready >= situation.spec.fewest_nodes and status.last_failure and status.recovery.not_before:
        situation.enter(phase, "BackOff", f"waiting a moment, after faults in a row: {status.last_failure.summary}")
    elif not any(record.failed_starts and not record.ready_since for record in situation.seats):
        # Otherwise the reason for the failed start stays up, while the next pod tries.
        file = situation.spec.code and situation.spec.code.requirements
        installing = f", and pip installs {file}" if file and any(node and node.agent for node in nodes) else ""
        situation.enter(phase, "WaitingForPods", f"{ready} of {situation.spec.nodes} pod(s) are ready{installing}")


def note_conditions(situation: Situation) -> None:
    status = situation.status
    for phase in ("Running", "Suspended", "Succeeded", "Failed"):
        known = any(condition.type == phase for condition in status.conditions)
        if known or phase in ("Running", status.phase):
            set_condition(situation, phase, status.phase == phase, status.reason, status.message)


def set_condition(situation: Situation, kind: str, holds: bool, reason: str, message: str) -> bool:
    """True if the condition's status has changed."""
    conditions = situation.status.conditions
    value: Literal["True", "False"] = "True" if holds else "False"
    index = next((index for index, known in enumerate(conditions) if known.type == kind), len(conditions))
    changed = index == len(conditions) or conditions[index].status != value
    since = situation.time.replace(microsecond=0) if changed else conditions[index].last_transition_time
    conditions[index : index + 1] = [
        Condition(type=kind, status=value, reason=reason, message=message, last_transition_time=since)
    ]
    return changed
