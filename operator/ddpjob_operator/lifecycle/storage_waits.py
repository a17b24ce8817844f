"""Handles a job that is held up by its volume or bucket, because that does not answer or refuses a checkpoint.

The job waits, since its newest state may exist only in a pod's memory. This module explains the wait in the status, and
says when `storageTimeoutSeconds` has run out.
"""

from typing import NamedTuple

from ddpjob.uris import is_uri
from ddpjob.wire.protocol import AgentState
from ddpjob_operator.lifecycle import reporting, restarts, timers
from ddpjob_operator.lifecycle.situation import Event, Situation

REASON = "WaitingForStorage"


class Wait(NamedTuple):
    problem: str
    # A pod has state that storage has not taken.
    holds_state: bool
    # storageTimeoutSeconds applies.
    has_limit: bool = True


def current(situation: Situation) -> Wait | None:
    waits = [wait for agent in situation.agents_at_work() if (wait := _wait_of(situation, agent))]
    return max(waits, key=lambda wait: (wait.has_limit, wait.holds_state), default=None)


def is_unsaved(situation: Situation, agent: AgentState) -> bool:
    """The job is stopping as planned, and the volume has refused the newest state."""
    attempt = situation.status.current_attempt
    is_planned = situation.spec.suspend or bool(attempt and attempt.ending and attempt.ending.planned)
    return is_planned and agent.outcome != "succeeded" and reporting.has_newest_state(situation, agent)


def keep_time(situation: Situation) -> None:
    clock, wait = situation.status.clock, current(situation)
    clock.storage_wait_since = (clock.storage_wait_since or situation.time) if wait and wait.has_limit else None


def is_overdue(situation: Situation) -> bool:
    since, limit = situation.status.clock.storage_wait_since, situation.spec.failure_policy.storage_timeout_seconds
    return since is not None and 0 < limit <= situation.seconds_since(since)


def give_up(situation: Situation, problem: str) -> None:
    limit = situation.spec.failure_policy.storage_timeout_seconds
    situation.finish("Failed", "StorageTimeout", f"{problem} (storageTimeoutSeconds is {limit})")


def explain(situation: Situation) -> bool:
    """True if the job is waiting for storage."""
    status, wait = situation.status, current(situation)
    if wait is None:
        if status.reason == REASON and status.current_attempt is not None and status.current_attempt.ending is None:
            situation.enter("Running", "Training", reporting.attempt_in_words(situation))
        return False
    limit = situation.spec.failure_policy.storage_timeout_seconds
    keeps = " keeps its newest state in memory, and" if wait.holds_state else ""
    message = f"{wait.problem} The job{keeps} waits{f' for up to {limit} s' if wait.has_limit and limit else ''}"
    if status.reason != REASON:
        situation.events.append(Event(REASON, message, warning=True))
    situation.enter(status.phase, REASON, message)
    return True


def _wait_of(situation: Situation, agent: AgentState) -> Wait | None:
    problem, attempt = agent.checkpoint_problem or "a commit has failed.", situation.status.current_attempt
    if agent.volume == "blocks" or is_unsaved(situation, agent):
        return Wait(problem, holds_state=agent.committing or is_unsaved(situation, agent))
    is_ending = attempt is not None and attempt.ending is not None and attempt.ending.step == "kill"
    is_delayed = is_uri(situation.status.output_path) and agent.committing and agent.checkpoint_problem is not None
    if is_delayed and (is_ending or agent.outcome == "succeeded"):
        # A bucket's outage passes, so only a job that fails anyway stops waiting.
        return Wait(problem, True, timers.is_past_deadline(situation) or (is_ending and restarts.is_fatal(situation)))
    return None
