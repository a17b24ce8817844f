"""The job's attempts, for a timeline and for its rate of faults."""

from ddpjob_operator.lifecycle.blame import FAULTS
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import AttemptSummary

MAX_ATTEMPTS = 20
_MAX_SUMMARY = 200
# Few, so that a calm week does not hide a bad hour.
_RECENT_FAULTS = 4


def open_attempt(now: Situation) -> None:
    status = now.status
    if status.attempts and (reason := status.attempts[-1].reason):
        status.restarts_by_reason[reason] = status.restarts_by_reason.get(reason, 0) + 1
    status.attempts.append(AttemptSummary(attempt=status.attempt, nodes=status.nodes, start_time=now.now))
    del status.attempts[:-MAX_ATTEMPTS]


def note_first_step(now: Situation) -> None:
    timing = next((each.progress.timing for each in now.reports() if each.progress), None)
    if timing is not None and (summary := _current(now)) and summary.first_step is None:
        summary.first_step = timing.first_step


def close_attempt(now: Situation, reason: str, fault: str | None = None) -> None:
    now.status.stragglers = []
    if summary := _current(now):
        summary.end_time, summary.reason, summary.summary = now.now, reason, fault and fault[:_MAX_SUMMARY]
        if summary.first_step is not None and now.status.progress is not None:
            summary.last_step = now.status.progress.step


def recent_faults(now: Situation) -> tuple[int, int]:
    """The last few faults, and the seconds of running in which they came."""
    faults, seconds = 0, 0.0
    for summary in reversed(now.status.attempts):
        if summary.end_time is not None and faults < _RECENT_FAULTS:
            faults += summary.reason in FAULTS
            seconds += (summary.end_time - summary.start_time).total_seconds()
    return faults, max(0, round(seconds))


def _current(now: Situation) -> AttemptSummary | None:
    """None for an attempt that an older operator opened."""
    return next((summary for summary in now.status.attempts[-1:] if summary.attempt == now.status.attempt), None)
