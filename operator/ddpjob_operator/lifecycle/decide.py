"""The lifecycle's entry point: `decide` runs all the rules once over a job, and returns its new status and actions.

The back end that calls it must store the new status first. Only then may it create or delete pods and tell the agents,
so that an operator that takes over finds in the status everything that was begun.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from ddpjob.wire.protocol import Directive
from ddpjob_operator.lifecycle import (
    check_verdicts,
    checks,
    debugging,
    directives,
    ending,
    goodput,
    history,
    late_causes,
    opening,
    protection,
    reporting,
    roster,
    spares,
    storage_waits,
    stragglers,
    timers,
    witnesses,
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
    """`obstacle` is why the back end could not create the pods that it was last asked for, or why they are queued."""
    # Several times quicker than a deep copy.
    situation = Situation(job, JobStatus.model_validate(status.model_dump()), nodes, time)
    if not status.is_final:
        _advance(situation, obstacle)
        spares.note(situation)
        timers.keep(situation)
        reporting.note_conditions(situation)
    situation.status.observed_generation = job.generation
    return Decision(
        status=situation.status,
        create=roster.to_create(situation),
        delete=roster.to_delete(situation),
        directives=directives.for_all(situation),
        events=situation.events,
        has_expired=timers.seconds_to_live(situation) == 0,
        again_in_seconds=_again_in(situation),
    )


def _advance(situation: Situation, obstacle: Cause | None) -> None:
    status = situation.status
    given = situation.spec.checkpoint.output_uri or situation.spec.checkpoint.path
    status.output_path = status.output_path or given or f"{situation.job.name}-{situation.job.uid[:8]}"
    late_causes.note(situation)
    if status.is_final:
        return
    witnesses.hear(situation)
    roster.note_arrivals(situation)
    checks.note(situation)
    spares.promote(situation)
    protection.note_level(situation)
    protection.note_stall(situation)
    reporting.note_progress(situation)
    reporting.note_checkpoints(situation)
    goodput.note_report(situation)
    history.note_first_step(situation)
    stragglers.note(situation)
    storage_waits.keep_time(situation)
    if status.current_attempt is not None:
        ending.advance(situation, status.current_attempt)
    debugging.note(situation)
    if status.current_attempt is None:
        goodput.note_gap(situation)
    if status.current_attempt is None and not status.is_final:
        _between_attempts(situation)
    if not status.is_final:
        roster.fill(situation)
        checks.begin_round(situation)
    if status.is_final or status.phase == "Suspended":
        return
    waits_for_storage = storage_waits.explain(situation)
    if status.current_attempt is None:
        if not waits_for_storage:
            reporting.explain_wait(situation, obstacle)
        if not situation.spec.suspend and timers.has_waited_too_long(situation):
            limit = situation.spec.failure_policy.start_timeout_seconds
            situation.finish("Failed", "StartTimeout", f"no start within {limit} s. {status.reason}: {status.message}")


def _between_attempts(situation: Situation) -> None:
    status = situation.status
    if timers.is_past_deadline(situation):
        situation.finish(
            "Failed", "DeadlineExceeded", f"activeDeadlineSeconds is {situation.spec.active_deadline_seconds}"
        )
        return
    if (wait := storage_waits.current(situation)) is not None:
        is_overdue = storage_waits.is_overdue(situation)
        if situation.spec.suspend and wait.holds_state and not is_overdue:
            return
        if is_overdue and not situation.spec.suspend:
            storage_waits.give_up(situation, wait.problem)
            return
    if situation.spec.suspend or roster.needs_new_group(situation):
        roster.disband(situation)
    if situation.spec.suspend:
        if status.phase != "Suspended":
            _suspend(situation)
        return
    if status.phase == "Suspended":
        situation.enter("Pending", "Resuming", "the job is no longer suspended")
    spares.promote(situation)  # for a pod that was replaced as its attempt closed
    for node in (situation.nodes.get(record.name) for record in situation.seats):
        if node is not None and node.agent is not None and (problem := node.agent.setup_problem):
            status.last_failure = FailureRecord(
                reason="SetupFailed",
                summary=problem,
                message=problem,
                attempt=status.attempt,
                time=situation.time,
                pod=node.name,
                node=node.machine,
            )
            situation.finish("Failed", "SetupFailed", problem)
            return
    if problem := check_verdicts.why_hopeless(situation):
        situation.finish("Failed", "CheckFailed", problem)
        return
    opening.try_open(situation)


def _suspend(situation: Situation) -> None:
    if lost := reporting.what_is_lost(situation.status):
        situation.enter("Suspended", "NotSaved", f"the job is suspended, but {lost}")
        situation.events.append(Event("NotSaved", situation.status.message, warning=True))
    else:
        situation.enter("Suspended", "Suspended", "the job is suspended, and resumes when `suspend` is false again")
        situation.events.append(Event("Suspended", "the job is suspended"))


def _again_in(situation: Situation) -> float | None:
    status = situation.status
    if status.is_final or status.phase == "Suspended":
        delays = [
            timers.seconds_to_live(situation),
            _IDLE_SECONDS * any(not node.ended for node in situation.nodes.values()),
        ]
        return min(filter(None, delays), default=None)
    if status.recovery.not_before is not None and situation.time < status.recovery.not_before:
        return min(_WATCH_SECONDS, -situation.seconds_since(status.recovery.not_before))
    is_live = status.current_attempt is not None or any(node.agent or node.ended for node in situation.nodes.values())
    return _WATCH_SECONDS if is_live else _IDLE_SECONDS
