"""Keeps `status.attempts`, the list of a job's last attempts with their times, steps and reasons for ending.

The timelines in `ddpjob describe` and in the report are drawn from it. It also gives the job's recent rate of faults,
which the operator passes on to the agents.
"""

from ddpjob_operator.lifecycle.blame import FAULTS
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import AttemptSummary

MAX_ATTEMPTS = 20
_MAX_SUMMARY = 200
# Few, so that a calm week does not hide a bad hour.
_RECENT_FAULTS = 4


def open_attempt(situation: Situation) -> None:
    status = situation.status
    if status.attempts and (reason := status.attempts[-1].reason):
        status.restarts_by_reason[reason] = status.restarts_by_reason.get(reason, 0) + 1
    status.attempts.append(AttemptSummary(attempt=status.attempt, nodes=status.nodes, start_time=situation.time))
    del status.attempts[:-MAX_ATTEMPTS]


def note_first_step(situation: Situation) -> None:
    timing = next((each.progress.timing for each in situation.reports() if each.progress), None)
    if timing is not None and (summary := _current(situation)) and summary.first_step is None:
        summary.first_step = timing.first_step


def close_attempt(situation: Situation, reason: str, fault: str | None = None) -> None:
    situation.status.stragglers = []
    if summary := _current(situation):
        summary.end_time, summary.reason, summary.summary = situation.time, reason, fault and fault[:_MAX_SUMMARY]
        if summary.first_step is not None and situation.status.progress is not None:
            summary.last_step = situation.status.progress.step


def correct(situation: Situation, attempt: int, reason: str, fault: str) -> None:
    """The count by reason stays as it is, since a counter must not fall."""
    for summary in situation.status.attempts:
        if summary.attempt == attempt:
            summary.reason, summary.summary = reason, fault[:_MAX_SUMMARY]


def recent_faults(situation: Situation) -> tuple[int, int]:
    """The last few faults, and the seconds of running in which they came."""
    faults, seconds = 0, 0.0
    for summary in reversed(situation.status.attempts):
        if summary.end_time is not None and faults < _RECENT_FAULTS:
            faults += summary.reason in FAULTS
            seconds += (summary.end_time - summary.start_time).total_seconds()
    return faults, max(0, round(seconds))


def _current(situation: Situation) -> AttemptSummary | None:
    """None for an attempt that an older operator opened."""
    return next(
        (summary for summary in situation.status.attempts[-1:] if summary.attempt == situation.status.attempt), None
    )
