"""Keeps `status.protection`, which says whether a fault would change the job's result, and the condition `Stalled`.

Both are put together from what each node's agent reports about its own workers.
"""

from ddpjob.wire import protocol
from ddpjob_operator.lifecycle import reporting
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.job import JobSpec

_STALLED = "Stalled"
# The reason of a node's stall whose ranks are all inside a step.
_STUCK_IN_STEP = "StuckInStep"


def note_level(situation: Situation) -> None:
    status, reports = situation.status, situation.reports()
    if status.protection == "Watched" and not status.recovery.only_watched and status.progress is not None:
        return  # a run that may have gone astray once does not become exact again
    # On its way to `ddpjob.protect`, a script may have made a step that only the observer has seen.
    in_library = [report for report in reports if report.uses_library]
    if told := [report.protection for report in in_library or reports if report.protection]:
        weakest = min(told, key=lambda each: each.is_exact)
        if status.protection == "Exact" and not in_library:
            return
        if status.protection == "Exact" and not weakest.is_exact:
            situation.events.append(Event("Inexact", weakest.reason, warning=True))
        status.protection, status.protection_reason = "Exact" if weakest.is_exact else "Watched", weakest.reason
    elif in_library:
        status.protection = "Watched"
        status.protection_reason = (
            "the job resumes, but its agents are of an earlier release, and do not say how exactly"
        )
    elif status.protection is None and status.attempt:
        status.protection, status.protection_reason = "None", _why_unseen(situation.spec)


def looks_stalled(situation: Situation) -> bool:
    reports = situation.reports()
    verdicts = {report.looks_stalled for report in reports}
    if None in verdicts and any(report.stall and report.stall.reason == _STUCK_IN_STEP for report in reports):
        return False  # those ranks may be waiting for a node that evaluates
    return True in verdicts and False not in verdicts and len(reports) == len(situation.members)


def note_stall(situation: Situation) -> None:
    stall = protocol.first_of(report.stall for report in situation.reports() if report.stall)
    if stall is not None and looks_stalled(situation):
        restarts = situation.spec.failure_policy.restart_on_stall
        message = stall.summary + (
            "" if restarts else ". The job runs on, since failurePolicy.restartOnStall is not set"
        )
        if reporting.set_condition(situation, _STALLED, True, "NoProgress", message):
            situation.events.append(Event(_STALLED, message, warning=True))
    elif any(condition.type == _STALLED for condition in situation.status.conditions):
        has_heard_all = len(situation.reports()) == len(situation.members)  # a new operator has not, at first
        if has_heard_all:
            reporting.set_condition(situation, _STALLED, False, "StallEnded", "the stall is over")


def _why_unseen(spec: JobSpec) -> str:
    if spec.framework == "tensorflow":
        return "a TensorFlow job is not watched"
    if spec.protect == "off":
        return "spec.protect is off, and the script has not called the library"
    if spec.entry == "command":
        return "a command is not watched, and its program has not called the library"
    return "no optimizer has stepped yet"
