"""Keeps `status.goodput`, which splits a job's active time into useful training and the kinds of overhead.

Rank 0 reports how it spent the time in its loop. Time that no report covers counts as start-up or recovery. A report is
added to the totals that were stored when its attempt opened, so hearing the same report twice changes nothing.
"""

from ddpjob_operator.lifecycle import timers
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import AttemptRecord, Goodput


def open_attempt(situation: Situation, attempt: AttemptRecord) -> None:
    note_gap(situation)
    attempt.goodput_before = situation.status.goodput or _plus(Goodput(), startup=timers.active_seconds(situation))
    attempt.recovers = _is_recovering(situation)


def note_report(situation: Situation) -> None:
    status, attempt = situation.status, situation.status.current_attempt
    report = situation.report_of(attempt.members[0]) if attempt else None
    timing = report.progress.timing if report and report.progress else None
    if attempt is None or timing is None or (before := attempt.goodput_before) is None:
        return
    start = {"recovery" if attempt.recovers else "startup": timing.start}
    status.goodput = total = _plus(
        before, **start, useful=timing.useful, data=timing.data, snapshot=timing.snapshot, repeated=timing.repeated
    )
    if attempt.recovers and status.recovery.seconds_before is not None:
        status.last_recovery_seconds = round(total.recovery_seconds - status.recovery.seconds_before, 3)
        status.recovery.seconds_before = None


def note_gap(situation: Situation) -> None:
    """Between attempts, and at the end."""
    status, total = situation.status, situation.status.goodput
    if total is None:
        return
    gap = max(0.0, timers.active_seconds(situation) - total.wall_seconds)
    if not _is_recovering(situation):
        status.goodput, status.recovery.seconds_before = _plus(total, startup=gap), None
        return
    if status.recovery.seconds_before is None:
        status.recovery.seconds_before = total.recovery_seconds
    status.goodput = _plus(total, recovery=gap)


def _is_recovering(situation: Situation) -> bool:
    ended = [attempt for attempt in situation.status.attempts if attempt.reason is not None]
    is_as_planned = not ended or ended[-1].reason in ("Succeeded", "Suspending", "DeadlineExceeded")
    return not is_as_planned and situation.status.phase not in ("Pending", "Suspended")


def _plus(total: Goodput, **seconds: float) -> Goodput:
    parts = {f"{part}_seconds": round(before + seconds.get(part, 0), 3) for part, before in total.parts().items()}
    wall = round(sum(parts.values()), 3)
    return Goodput(ratio=round(parts["useful_seconds"] / (wall or 1), 4), wall_seconds=wall, **parts)
