"""One pass over a job. A back end stores the new status first, and only then acts and tells the agents."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from ddpjob.wire.protocol import Directive
from ddpjob_operator.lifecycle import (
    directives,
    ending,
    goodput,
    history,
    opening,
    reporting,
    roster,
    stragglers,
    timers,
)
from ddpjob_operator.lifecycle.situation import Cause, Event, Job, Node, Situation
from ddpjob_operator.spec.status import FailureRecord, JobStatus

_WATCH_SECONDS = 1.0
_IDLE_SECONDS = 5.0


@dataclass(frozen=True)
class Decision:
    status: JobStatus
    # Pod names by index.
    create: dict[int, str]
    delete: list[str]
    directives: dict[str, Directive]
    events: list[Event]
    # The job has outlived ttlSecondsAfterFinished.
    has_expired: bool
    # When time alone may change the decision. None: it cannot.
    again_in_seconds: float | None


def decide(
    job: Job, status: JobStatus, nodes: Mapping[str, Node], time: datetime, obstacle: Cause | None = None
) -> Decision:
    """`obstacle` is why the back end could not create the pods that it was last asked for."""
    # Several times quicker than a deep copy.
    now = Situation(job, JobStatus.model_validate(status.model_dump()), nodes, time)
    if not status.is_final:
        _advance(now, obstacle)
        timers.keep(now)
        reporting.note_conditions(now)
    now.status.observed_generation = job.generation
    return Decision(
        status=now.status,
        create=roster.to_create(now),
        delete=roster.to_delete(now),
        directives=directives.for_all(now),
        events=now.events,
        has_expired=timers.seconds_to_live(now) == 0,
        again_in_seconds=_again_in(now),
    )


def _advance(now: Situation, obstacle: Cause | None) -> None:
    status = now.status
    status.output_path = status.output_path or now.spec.checkpoint.path or f"{now.job.name}-{now.job.uid[:8]}"
    roster.note_arrivals(now)
    reporting.note_progress(now)
    reporting.note_checkpoints(now)
    goodput.note_report(now)
    history.note_first_step(now)
    stragglers.note(now)
    if status.current_attempt is not None:
        ending.advance(now, status.current_attempt)
    if status.current_attempt is None:
        goodput.note_gap(now)
    if status.current_attempt is None and not status.is_final:
        _between_attempts(now)
    if not status.is_final:
        roster.fill(now)
    if status.current_attempt is None and status.phase not in ("Suspended", "Succeeded", "Failed"):
        reporting.explain_wait(now, obstacle)
        if timers.has_waited_too_long(now):
            limit = now.spec.failure_policy.start_timeout_seconds
            now.finish("Failed", "StartTimeout", f"no start within {limit} s. {status.reason}: {status.message}")


def _between_attempts(now: Situation) -> None:
    status = now.status
    if timers.is_past_deadline(now):
        now.finish("Failed", "DeadlineExceeded", f"activeDeadlineSeconds is {now.spec.active_deadline_seconds}")
        return
    if now.spec.suspend or roster.needs_new_group(now):
        roster.disband(now)
    if now.spec.suspend:
        if status.phase != "Suspended":
            now.enter("Suspended", "Suspended", "the job is suspended, and resumes when `suspend` is false again")
            now.events.append(Event("Suspended", "the job is suspended"))
        return
    if status.phase == "Suspended":
        now.enter("Pending", "Resuming", "the job is no longer suspended")
    for node in (now.nodes.get(record.name) for record in status.pods):
        if node is not None and node.agent is not None and (problem := node.agent.setup_problem):
            status.last_failure = FailureRecord(
                reason="SetupFailed",
                summary=problem,
                message=problem,
                attempt=status.attempt,
                time=now.now,
                pod=node.name,
                node=node.machine,
            )
            now.finish("Failed", "SetupFailed", problem)
            return
    opening.try_open(now)


def _again_in(now: Situation) -> float | None:
    status = now.status
    if status.is_final or status.phase == "Suspended":
        delays = [timers.seconds_to_live(now), _IDLE_SECONDS * any(not node.ended for node in now.nodes.values())]
        return min(filter(None, delays), default=None)
    if status.recovery.not_before is not None and now.now < status.recovery.not_before:
        return min(_WATCH_SECONDS, -now.seconds_since(status.recovery.not_before))
    is_live = status.current_attempt is not None or any(node.agent or node.ended for node in now.nodes.values())
    return _WATCH_SECONDS if is_live else _IDLE_SECONDS
