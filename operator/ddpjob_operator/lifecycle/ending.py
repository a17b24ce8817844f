"""Ends the running attempt, after success, a fault or a planned stop such as a resize.

A fault on any node ends the attempt on all of them. The operator first waits for the cause, for stacks or for a save,
and then has the workers killed. It closes the attempt only when none of them can still be running, so that two attempts
never train at once.
"""

from ddpjob.wire.protocol import BLAME_SECONDS
from ddpjob_operator.lifecycle import (
    blame,
    checks,
    history,
    late_causes,
    opening,
    protection,
    restarts,
    roster,
    storage_waits,
    timers,
)
from ddpjob_operator.lifecycle.situation import Cause, Event, Situation
from ddpjob_operator.spec.status import AttemptRecord, Ending, FailureRecord, Member, PlannedStop

_EXPLANATIONS = {
    "Suspending": "stopping between two steps, to save",
    "Resizing": "stopping between two steps, to change the number of nodes",
    "PodLeaving": "stopping between two steps, since a pod is leaving",
    "DeadlineExceeded": "stopping between two steps, to save before the job fails",
}
# An agent gives up by itself after 40 s. The wait is counted in checks, so that an operator's outage is only one.
_KILL_CHECKS, _CHECK_SECONDS = 6, 10
_NOT_KILLED = f"its workers were not gone {_KILL_CHECKS * _CHECK_SECONDS} s after the order to kill them"


def advance(situation: Situation, attempt: AttemptRecord) -> None:
    for member in attempt.members:
        _observe(situation, member)
    if all(member.finished for member in attempt.members):
        history.close_attempt(situation, "Succeeded")
        situation.finish("Succeeded", "Succeeded", f"all workers of attempt {situation.status.attempt} finished")
        return
    ending = attempt.ending = attempt.ending or _begin(situation)
    if ending is None:
        return
    if ending.step != "kill" and _may_kill(situation, ending):
        ending.step, ending.since = "kill", situation.time
    if ending.step == "kill":
        _check_kill(situation, ending)
    if ending.step == "kill" and all(_is_settled(situation, member) for member in attempt.members):
        if (fault := blame.first_cause(situation, ending)) is not None:
            history.close_attempt(situation, fault.record.reason, fault.record.summary)
            late_causes.expect(situation, fault.record)
        else:
            history.close_attempt(situation, ending.planned or "Hung")
        restarts.judge(situation, attempt, fault)
        situation.status.current_attempt, situation.status.nodes = None, 0
        if ending.problem is not None and not situation.status.is_final:  # the kill itself may have ended the wait
            storage_waits.give_up(situation, ending.problem)
        if fault is not None and fault.record.reason == "ECCError" and not situation.status.is_final:
            roster.move_away(situation, fault.record)
        if fault is not None and fault.counts and not situation.status.is_final:
            checks.suspect(situation, fault.record)
        for member in attempt.members:
            is_stuck = member.loss is not None and member.loss.message == _NOT_KILLED
            if is_stuck and member.pod in situation.nodes and not situation.status.is_final:
                roster.replace_stuck(situation, member.pod, _NOT_KILLED)


def _check_kill(situation: Situation, ending: Ending) -> None:
    reports = [(member, situation.report_of(member)) for member in situation.members if not member.gone]
    late = [member for member, report in reports if report is None or report.busy]
    if late and situation.seconds_since(ending.checked or ending.since) >= _CHECK_SECONDS:
        ending.kill_checks, ending.checked = ending.kill_checks + 1, situation.time
    if ending.kill_checks >= _KILL_CHECKS:
        for member in late:
            member.gone = True
            _note_loss(member, Cause("NodeLost", _NOT_KILLED))


def _observe(situation: Situation, member: Member) -> None:
    if member.gone:
        return
    node, report = situation.nodes.get(member.pod), situation.report_of(member)
    member.finished |= report is not None and report.outcome == "succeeded" and not report.committing
    member.gone = node is None or node.ended or roster.is_unreachable(node) or _can_do_without(situation, member)
    cause = roster.loss_of(node, was_heard=True)
    if cause is None and node is not None and node.agent is not None and node.agent.leaving:
        cause = Cause("PodLost", "the agent was told to stop")
    # A pod that has vanished says less about why than it did before.
    if cause is not None and not member.finished and (node is not None or member.loss is None):
        _note_loss(member, cause)


def _can_do_without(situation: Situation, member: Member) -> bool:
    """A member that has closed its connections is dead. Its pod's end tells why, but no new attempt waits for that."""
    last = situation.status.last_failure
    may_be_a_crash_loop = last is not None and last.reason == "OOMKilled"
    return member.missed == "closed" and not may_be_a_crash_loop and opening.has_enough_nodes(situation)


def _note_loss(member: Member, cause: Cause) -> None:
    member.loss = FailureRecord(
        reason=cause.reason,
        summary=f"{member.pod}: {cause.message}",
        message=cause.message,
        pod=member.pod,
        node=member.node,
        exit_code=cause.exit_code,
    )


def _begin(situation: Situation) -> Ending | None:
    reports = situation.reports()
    stalled = {report.stalled for report in reports}
    if _has_lost_member(situation) or any(report.failure for report in reports):
        situation.enter("Restarting", "Fault", f"attempt {situation.status.attempt} had a fault, and is being ended")
        return Ending(step="blame", since=situation.time)
    hangs = True in stalled and False not in stalled and len(reports) == len(situation.members)
    hangs = hangs or any(report.has_frozen_worker for report in reports)
    if hangs or (situation.spec.failure_policy.restart_on_stall and protection.looks_stalled(situation)):
        situation.enter("Restarting", "Hung", "the workers are stuck, so their stacks are being taken")
        return Ending(step="dump", since=situation.time)
    if any(member.loss for member in situation.members):
        return _planned_stop(situation, "PodLeaving")
    if timers.is_past_deadline(situation):
        return _planned_stop(situation, "DeadlineExceeded")
    if situation.spec.suspend:
        return _planned_stop(situation, "Suspending")
    if storage_waits.is_overdue(situation) and (wait := storage_waits.current(situation)):
        return Ending(step="kill", since=situation.time, planned="StorageTimeout", problem=wait.problem)
    return _planned_stop(situation, "Resizing") if opening.should_resize(situation) else None


def _planned_stop(situation: Situation, reason: PlannedStop) -> Ending:
    """A node that stays is asked to save, so that the next attempt finds the state in memory."""
    situation.enter("Restarting" if reason in ("Resizing", "PodLeaving") else "Running", reason, _EXPLANATIONS[reason])
    situation.events.append(Event(reason, _EXPLANATIONS[reason]))
    saver = next((member for member in situation.members if _stays(situation, member)), situation.members[0])
    return Ending(step="stop", since=situation.time, planned=reason, saver=saver.pod)


def _may_kill(situation: Situation, ending: Ending) -> bool:
    reports, waited = situation.reports(), situation.seconds_since(ending.since)
    if _has_lost_member(situation) or sum(report.outcome is not None for report in reports) == len(situation.members):
        return True
    if ending.step == "dump":
        return waited > BLAME_SECONDS
    if ending.step == "blame":
        return waited > BLAME_SECONDS or any(report.failure and not report.failure.collateral for report in reports)
    if waited > situation.spec.checkpoint.save_timeout_seconds:
        return True
    if any(report.can_pause for report in reports) and any(r.outcome in ("failed", "stopped") for r in reports):
        return True  # no step can finish any more
    # Rank 0 may still be busy with code that belongs to the saved step, such as writing a best checkpoint.
    saved = [report.progress.step for report in reports if report.outcome == "saved" and report.progress]
    first = situation.report_of(situation.members[0])
    return bool(saved and first and first.progress and first.progress.passed_step >= max(saved))


def _is_settled(situation: Situation, member: Member) -> bool:
    if member.gone:
        return True
    report = situation.report_of(member)
    if report is None or report.busy:
        return False
    if report.leaving and not situation.nodes[member.pod].deleted:
        return False  # only the pod's end will tell whether it went over a limit of its own
    if storage_waits.is_overdue(situation) or not (report.committing or storage_waits.is_unsaved(situation, report)):
        return True
    if report.outcome == "succeeded":
        return False
    if situation.spec.checkpoint.output_uri and report.leaving and not report.ready:
        return False  # its files are still on their way to the bucket, where its successor will look for them
    # A commit is awaited if nothing else holds that state, or if this may be the job's last word.
    others_hold_it = report.outcome != "saved" and any(_stays(situation, other) for other in situation.members)
    return (_stays(situation, member) or others_hold_it) and not restarts.is_fatal(situation)


def _stays(situation: Situation, member: Member) -> bool:
    listed = any(record.name == member.pod for record in situation.seats)
    all_go = situation.spec.suspend or timers.is_past_deadline(situation) or roster.needs_new_group(situation)
    return listed and member.loss is None and not member.gone and not all_go


def _has_lost_member(situation: Situation) -> bool:
    return any((member.gone or member.missed) and not member.finished for member in situation.members)
