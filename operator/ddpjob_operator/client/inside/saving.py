"""Asks rank 0 for a checkpoint, and waits until the status shows it."""

from collections.abc import Callable, Iterable

from ddpjob.wire.visits import Question
from ddpjob_operator.client.inside.visiting import Agents, after, member_of
from ddpjob_operator.client.job import Job
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.status import CheckpointRecord


def save(watched: Iterable[Job], agents_of: Callable[[Job], Agents], timeout: float) -> CheckpointRecord:
    is_overdue, asked_in, step = after(timeout), None, 0
    for job in watched:
        status, last = job.status, job.status.last_checkpoint
        if asked_in is None:
            if status.recovery.only_watched or status.protection == "None":
                member_of(job, 0)
                raise Error(
                    f"ddpjob does not hold the state of {job.name}, so it cannot save it: {status.protection_reason}"
                )
            asked_in, step = status.attempt, _ask(agents_of(job))
        elif last is not None and last.step >= step:
            return last
        elif status.attempt != asked_in and status.attempts[-1].first_step is not None and status.phase == "Running":
            asked_in, step = status.attempt, _ask(agents_of(job))  # a fault has taken the wish with it
        elif status.is_final or status.phase == "Suspended" or is_overdue():
            break
    failed = next((each.message for each in status.conditions if each.reason == "CheckpointFailed"), None)
    cause = failed or (status.message if status.reason != "Training" else f"no step has ended within {timeout:.0f} s")
    raise Error(f"the job {job.name} has no checkpoint of step {step} yet: {cause}")


def _ask(agents: Agents) -> int:
    return agents.ask(member_of(agents.job, 0).pod, Question("save")).step
