"""Shows in the status which ranks have stopped in the debugger, and how to attach to them.

Such a rank makes no progress, but its agent does not report a hang meanwhile, so the job is not restarted.
"""

from ddpjob_operator.lifecycle import reporting
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.status import BreakpointRecord

REASON = "AtBreakpoint"
_MAX_NAMED = 16


def note(situation: Situation) -> None:
    status, attempt = situation.status, situation.status.current_attempt
    stops = [stop for report in situation.reports() for stop in report.breakpoints]
    status.breakpoints = [BreakpointRecord(rank=each.rank, place=each.place) for each in stops[:_MAX_NAMED]] or None
    if attempt is None or attempt.ending is not None:
        return
    if stops:
        others = f", and so do {len(stops) - 1} more" * (len(stops) > 1)
        message = (
            f"rank {stops[0].rank} waits at {stops[0].place}{others}. To attach: ddpjob debug {situation.job.name}"
        )
        if status.reason != REASON:
            situation.events.append(Event(REASON, message, warning=True))
        situation.enter("Running", REASON, message)
    elif status.reason == REASON:
        situation.enter("Running", "Training", reporting.attempt_in_words(situation))
