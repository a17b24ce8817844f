"""Corrects the last failure when Kubernetes says why a pod ended only after the job has gone on without it.

A pod that the kernel kills for its memory looks at first like any other that is lost. That is the job's own fault, and
must count toward maxRestarts all the same.
"""

from ddpjob_operator.lifecycle import history, restarts, roster
from ddpjob_operator.lifecycle.blame import OWN_FAULTS
from ddpjob_operator.lifecycle.situation import Cause, Situation
from ddpjob_operator.spec.status import FailureRecord


def expect(situation: Situation, failure: FailureRecord) -> None:
    """As an attempt closes."""
    node = situation.nodes.get(failure.pod or "")
    if node is not None and node.missed is not None and failure.reason not in OWN_FAULTS:
        situation.status.recovery.unexplained = failure.model_copy()


def note(situation: Situation) -> None:
    recovery = situation.status.recovery
    if (failure := recovery.unexplained) is None:
        return
    node = situation.nodes.get(failure.pod or "")
    if node is None or node.ended or roster.is_silent(node) or not node.hung_up:
        recovery.unexplained = None
    if node is not None and node.ended and node.cause is not None:
        _correct(situation, failure, node.cause)


def _correct(situation: Situation, failure: FailureRecord, cause: Cause) -> None:
    status = situation.status
    history.correct(situation, failure.attempt, cause.reason, f"{failure.pod}: {cause.message}")
    failure.reason, failure.message, failure.exit_code = cause
    failure.summary = f"{failure.pod}: {cause.message}"
    if status.last_failure is None or status.last_failure.attempt == failure.attempt:
        status.last_failure = failure
    if cause.reason in OWN_FAULTS:
        restarts.count_late(situation, failure)
