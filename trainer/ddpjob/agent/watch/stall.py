"""Notices a stall: every rank of the node has been inside one step for far longer than a step usually takes.

This reports a stuck job long before `hangTimeoutSeconds` has passed, which is what `hang.py` waits for.
"""

import math
import time
from collections.abc import Collection

from ddpjob.agent.spawn import processes
from ddpjob.agent.watch.worker import JoinedWorker

# Of such a stall. By it the operator knows to wait for every node's word.
REASON = "StuckInStep"
_USUAL_STEPS = 5
_LONGEST_CALLS = 2
# The floor is this share of hangTimeoutSeconds, so a job with slow steps now and then has one setting to raise.
_SHARE_OF_TIMEOUT = 1 / 20
_LEAST_SECONDS = 5
# A worker's probe cannot run while C code holds the GIL. Its last word then says nothing about the present.
_FRESH_SECONDS = 3


def seconds_stuck(workers: Collection[JoinedWorker], expected: int, timeout: int) -> int | None:
    """The limit that all the node's `expected` workers have passed, or None."""
    if not timeout or len(workers) < expected:
        return None
    if any(each.counters.steps_done <= each.counters.steps_before_loop for each in workers):
        return None  # a first step may take any time
    limit = max(_LEAST_SECONDS, timeout * _SHARE_OF_TIMEOUT, *map(_patience_with, workers))
    return math.floor(limit) if all(_is_stuck(each, limit) for each in workers) else None


def _patience_with(worker: JoinedWorker) -> float:
    counters = worker.counters
    usual = worker.pace.step_seconds or (counters.stepped_at - counters.began_at) / counters.steps_done / 1e9
    return max(_USUAL_STEPS * usual, _LONGEST_CALLS * counters.longest_step_call / 1e9)


def _is_stuck(worker: JoinedWorker, limit: float) -> bool:
    counters = worker.counters
    if counters.idle_seconds <= limit or not counters.probed_at:
        return False
    silence = (time.monotonic_ns() - counters.probed_at) / 1e9
    if silence > limit:
        return processes.is_stopped(worker.pid)
    return silence < _FRESH_SECONDS and counters.in_step_call / 1e9 > limit
