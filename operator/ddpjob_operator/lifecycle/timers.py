"""The time limits. Time in a queue or suspended counts toward none of them."""

from ddpjob_operator.lifecycle.situation import Situation


def is_queued(now: Situation) -> bool:
    nodes = [node for record in now.status.pods if (node := now.nodes.get(record.name))]
    # Once a gang is partly placed, its pods hold resources, and the wait is the job's own again.
    awaits_gang = bool(now.spec.scheduling.gang and nodes) and all(node.machine is None for node in nodes)
    return now.status.current_attempt is None and (awaits_gang or any(node.gated for node in nodes))


def keep(now: Situation) -> None:
    status, clock = now.status, now.status.clock
    counts = not (status.is_final or status.phase == "Suspended" or is_queued(now))
    if not counts:
        clock.active_seconds = active_seconds(now)
    clock.active_since = (clock.active_since or now.now) if counts else None
    clock.waiting_since = (clock.waiting_since or now.now) if counts and status.current_attempt is None else None


def active_seconds(now: Situation) -> float:
    clock = now.status.clock
    return clock.active_seconds + (now.seconds_since(clock.active_since) if clock.active_since else 0)


def is_past_deadline(now: Situation) -> bool:
    return 0 < now.spec.active_deadline_seconds <= active_seconds(now)


def has_waited_too_long(now: Situation) -> bool:
    since, back_off_ends = now.status.clock.waiting_since, now.status.recovery.not_before
    if since is None or is_queued(now):
        return False
    return 0 < now.spec.failure_policy.start_timeout_seconds <= now.seconds_since(max(since, back_off_ends or since))


def seconds_to_live(now: Situation) -> float | None:
    """Until a finished job is to be deleted. None: never."""
    limit, finished = now.spec.ttl_seconds_after_finished, now.status.completion_time
    return None if limit is None or finished is None else max(0.0, limit - now.seconds_since(finished))
