"""How an attempt ends. Any fault ends it for everyone, and it is closed only when no worker of it can be running."""

from ddpjob.wire.protocol import BLAME_SECONDS
from ddpjob_operator.lifecycle import blame, history, opening, restarts, roster, timers
from ddpjob_operator.lifecycle.situation import Cause, Event, Situation
from ddpjob_operator.spec.status import AttemptRecord, Ending, FailureRecord, Member, PlannedStop

_EXPLANATIONS = {
    "Suspending": "stopping between two steps, to save and free the pods",
    "Resizing": "stopping between two steps, to change the number of nodes",
    "PodLeaving": "stopping between two steps, since a pod is leaving",
    "DeadlineExceeded": "stopping between two steps, to save before the job fails",
}


def advance(now: Situation, attempt: AttemptRecord) -> None:
    for member in attempt.members:
        _observe(now, member)
    if all(member.finished for member in attempt.members):
        history.close_attempt(now, "Succeeded")
        now.finish("Succeeded", "Succeeded", f"all workers of attempt {now.status.attempt} finished")
        return
    ending = attempt.ending = attempt.ending or _begin(now)
    if ending is None:
        return
    if ending.step != "kill" and _may_kill(now, ending):
        ending.step, ending.since = "kill", now.now
    if ending.step == "kill" and all(_is_settled(now, member) for member in attempt.members):
        if (fault := blame.first_cause(now, ending)) is not None:
            history.close_attempt(now, fault.record.reason, fault.record.summary)
        else:
            history.close_attempt(now, ending.planned or "Hung")
        restarts.judge(now, attempt, fault)
        now.status.current_attempt, now.status.nodes = None, 0
        if fault is not None and fault.record.reason == "ECCError" and not now.status.is_final:
            roster.move_away(now, fault.record)


def _observe(now: Situation, member: Member) -> None:
    if member.gone:
        return
    node, report = now.nodes.get(member.pod), now.report_of(member)
    member.finished |= report is not None and report.outcome == "succeeded" and not report.committing
    member.gone = node is None or node.ended or roster.is_silent(node)
    cause = roster.loss_of(node, was_heard=True)
    if cause is None and node is not None and node.agent is not None and node.agent.leaving:
        cause = Cause("PodLost", "the agent was told to stop")
    # A pod that has vanished says less about why than it did before.
    if cause is not None and not member.finished and (node is not None or member.loss is None):
        member.loss = FailureRecord(
            reason=cause.reason,
            summary=f"{member.pod}: {cause.message}",
            message=cause.message,
            pod=member.pod,
            node=member.node,
            exit_code=cause.exit_code,
        )


def _begin(now: Situation) -> Ending | None:
    reports = now.reports()
    stalled = {report.stalled for report in reports}
    if _has_lost_member(now) or any(report.failure for report in reports):
        now.enter("Restarting", "Fault", f"attempt {now.status.attempt} had a fault, and is being ended")
        return Ending(step="blame", since=now.now)
    if True in stalled and False not in stalled and len(reports) == len(now.members):
        now.enter("Restarting", "Hung", "no worker makes progress, so their stacks are being taken")
        return Ending(step="dump", since=now.now)
    if any(member.loss for member in now.members):
        return _planned_stop(now, "PodLeaving")
    if timers.is_past_deadline(now):
        return _planned_stop(now, "DeadlineExceeded")
    if now.spec.suspend:
        return _planned_stop(now, "Suspending")
    return _planned_stop(now, "Resizing") if opening.should_resize(now) else None


def _planned_stop(now: Situation, reason: PlannedStop) -> Ending:
    """A node that stays is asked to save, so that the next attempt finds the state in memory."""
    now.enter("Restarting" if reason in ("Resizing", "PodLeaving") else "Running", reason, _EXPLANATIONS[reason])
    now.events.append(Event(reason, _EXPLANATIONS[reason]))
    saver = next((member for member in now.members if _stays(now, member)), now.members[0])
    return Ending(step="stop", since=now.now, planned=reason, saver=saver.pod)


def _may_kill(now: Situation, ending: Ending) -> bool:
    reports, waited = now.reports(), now.seconds_since(ending.since)
    if _has_lost_member(now) or sum(report.outcome is not None for report in reports) == len(now.members):
        return True
    if ending.step == "dump":
        return waited > BLAME_SECONDS
    if ending.step == "blame":
        return waited > BLAME_SECONDS or any(report.failure and not report.failure.collateral for report in reports)
    if waited > now.spec.checkpoint.save_timeout_seconds:
        return True
    if any(report.can_pause for report in reports) and any(r.outcome in ("failed", "stopped") for r in reports):
        return True  # no step can finish any more
    # Rank 0 may still be busy with code that belongs to the saved step, such as writing a best checkpoint.
    saved = [report.progress.step for report in reports if report.outcome == "saved" and report.progress]
    first = now.report_of(now.members[0])
    return bool(saved and first and first.progress and first.progress.passed_step >= max(saved))


def _is_settled(now: Situation, member: Member) -> bool:
    if member.gone:
        return True
    report = now.report_of(member)
    if report is None or report.busy:
        return False
    if report.leaving and not now.nodes[member.pod].deleted:
        return False  # only the pod's end will tell whether it went over a limit of its own
    if not report.committing:
        return True
    if report.outcome == "succeeded":
        return False
    # A commit is awaited if nothing else holds that state, or if this may be the job's last word.
    others_hold_it = report.outcome != "saved" and any(_stays(now, other) for other in now.members)
    return (_stays(now, member) or others_hold_it) and not restarts.is_fatal(now)


def _stays(now: Situation, member: Member) -> bool:
    listed = any(record.name == member.pod for record in now.status.pods[: now.spec.nodes])
    all_go = now.spec.suspend or timers.is_past_deadline(now) or roster.needs_new_group(now)
    return listed and member.loss is None and not member.gone and not all_go


def _has_lost_member(now: Situation) -> bool:
    return any(member.gone and not member.finished for member in now.members)
