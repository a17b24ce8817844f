"""Builds the timeline of a job's attempts: when each ran, and whether a fault, a planned stop or success ended it."""

import math
import typing
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from ddpjob_operator.report.axes import Axis, time_axis
from ddpjob_operator.report.wording import in_utc
from ddpjob_operator.spec.status import AttemptSummary, JobStatus, PlannedStop

Outcome = Literal["open", "succeeded", "planned", "fault"]
# No job is active for longer. A damaged status may say so.
_YEARS = 1e9


@dataclass(frozen=True)
class Span:
    """An attempt, in seconds since the first one on the timeline was opened."""

    attempt: AttemptSummary
    outcome: Outcome
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]
    axis: Axis

    @property
    def faults_at_a_step(self) -> list[AttemptSummary]:
        return [span.attempt for span in self.spans if span.outcome == "fault" and span.attempt.last_step is not None]


def timeline_of(status: JobStatus, now: datetime | None = None) -> Timeline | None:
    """`now` is for a status that is known to be current."""
    if not status.attempts:
        return None
    origin = min(in_utc(attempt.start_time) for attempt in status.attempts)
    spans = []
    for attempt in status.attempts:
        start = (in_utc(attempt.start_time) - origin).total_seconds()
        spans.append(Span(attempt, _outcome(attempt), start, start + max(_seconds(attempt, status, now), 0)))
    return Timeline(spans, time_axis(max(1.0, *(span.end for span in spans))))


@dataclass(frozen=True)
class Lifetime:
    start: datetime
    end: datetime | None
    # What the active time leaves of the span between the two.
    away_seconds: float = 0.0


def lifetime_of(status: JobStatus) -> Lifetime | None:
    """The active time includes the start of the pods, which comes before `startTime`."""
    if (start := status.clock.first_active or status.start_time) is None:
        return None
    end, active = status.completion_time, sum(status.goodput.parts().values()) if status.goodput else math.nan
    if end is None or not 0 < active < _YEARS:
        return Lifetime(start, end)
    start = min(in_utc(start), in_utc(end) - timedelta(seconds=active))  # an earlier release has no `firstActive`
    return Lifetime(start, end, (in_utc(end) - start).total_seconds() - active)


def _outcome(attempt: AttemptSummary) -> Outcome:
    if attempt.reason is None:
        return "open"
    if attempt.reason == "Succeeded":
        return "succeeded"
    return "planned" if attempt.reason in typing.get_args(PlannedStop) else "fault"


def _seconds(attempt: AttemptSummary, status: JobStatus, now: datetime | None) -> float:
    """An open attempt lasts as long as the status knows of, since the file may be much older than the page."""
    start = in_utc(attempt.start_time)
    if end := attempt.end_time or status.completion_time or now:
        return (in_utc(end) - start).total_seconds()
    known = [0.0]
    if status.last_checkpoint_time:
        known.append((in_utc(status.last_checkpoint_time) - start).total_seconds())
    if status.goodput and status.current_attempt:
        before = status.current_attempt.goodput_before
        known.append(status.goodput.wall_seconds - (before.wall_seconds if before else 0))
    return max(filter(math.isfinite, known))
