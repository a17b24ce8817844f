"""Keeps the clocks for `activeDeadlineSeconds`, `startTimeoutSeconds` and `ttlSecondsAfterFinished`.

Time that a job spends in a queue or suspended counts toward none of these limits.
"""

from ddpjob_operator.lifecycle.situation import Situation


def is_queued(situation: Situation) -> bool:
    nodes = [node for record in situation.seats if (node := situation.nodes.get(record.name))]
    # Once a gang is partly placed, its pods hold resources, and the wait is the job's own again.
    awaits_gang = bool(situation.spec.scheduling.gang and nodes) and all(node.machine is None for node in nodes)
    return situation.status.current_attempt is None and (awaits_gang or any(node.gated for node in nodes))


def keep(situation: Situation) -> None:
    status, clock = situation.status, situation.status.clock
    counts = not (status.is_final or status.phase == "Suspended" or is_queued(situation))
    if counts and not status.attempt:
        clock.first_active = clock.first_active or situation.time
    if not counts:
        clock.active_seconds = active_seconds(situation)
    clock.active_since = (clock.active_since or situation.time) if counts else None
    clock.waiting_since = (clock.waiting_since or situation.time) if counts and status.current_attempt is None else None


def active_seconds(situation: Situation) -> float:
    clock = situation.status.clock
    return clock.active_seconds + (situation.seconds_since(clock.active_since) if clock.active_since else 0)


def is_past_deadline(situation: Situation) -> bool:
    return 0 < situation.spec.active_deadline_seconds <= active_seconds(situation)


def has_waited_too_long(situation: Situation) -> bool:
    since, back_off_ends = situation.status.clock.waiting_since, situation.status.recovery.not_before
    if since is None or is_queued(situation):
        return False
    return (
        0
        < situation.spec.failure_policy.start_timeout_seconds
        <= situation.seconds_since(max(since, back_off_ends or since))
    )


def seconds_to_live(situation: Situation) -> float | None:
    """Until a finished job is to be deleted. None: never."""
    limit, finished = situation.spec.ttl_seconds_after_finished, situation.status.completion_time
    return None if limit is None or finished is None else max(0.0, limit - situation.seconds_since(finished))
