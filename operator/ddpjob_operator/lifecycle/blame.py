"""Finds the first cause of a fault among everything that the agents report.

When one rank dies, its peers crash too, on their broken connections. The status should name the rank or the pod that
failed first, and that cause also decides whether the restart counts toward `maxRestarts`.
"""

from dataclasses import dataclass

from ddpjob.wire import protocol
from ddpjob_operator.lifecycle import ranks
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import Ending, FailureRecord

# What a job does to itself. All else is done to it, and does not count toward maxRestarts.
OWN_FAULTS = (
    "WorkerCrashed",
    "OOMKilled",
    "DiskLimitExceeded",
    "Hung",
    "CUDAOutOfMemory",
    "NCCLError",
    "ECCError",
    "AgentCrashed",
)
FAULTS = (*OWN_FAULTS, "Preempted", "PodLost", "NodeLost")


@dataclass(frozen=True)
class Fault:
    record: FailureRecord
    # A restart cannot cure it.
    fatal: bool = False
    # For a rank's own exception: the steps that it had finished, and whether it resumes by the library.
    step: int | None = None
    resumes: bool = False
    # Even the first failure is a broken connection, whose traceback no worker has printed.
    is_unseen: bool = False

    @property
    def details(self) -> str:
        """What a console shows under the first cause."""
        return self.record.message if self.is_unseen else cut_off_in_words(self.record)

    @property
    def counts(self) -> bool:
        return self.record.reason in OWN_FAULTS


def cut_off_in_words(failure: FailureRecord) -> str:
    return f"{failure.cut_off} then lost the connection. The tracebacks are in logs/" if failure.cut_off else ""


def first_cause(situation: Situation, ending: Ending) -> Fault | None:
    """None if the attempt ended as planned, or if a hang went away by itself."""
    fault = _lost_member(situation) or (None if ending.planned else _first_failure(situation))
    if fault is not None:
        fault.record.attempt, fault.record.time = situation.status.attempt, situation.time
        cut_off = {rank for report in situation.reports() for rank in report.cut_off} - {fault.record.rank}
        fault.record.cut_off = ranks.in_words(cut_off) if cut_off else None
    return fault


def _lost_member(situation: Situation) -> Fault | None:
    losses = [member.loss for member in situation.members if member.loss]
    return Fault(min(losses, key=lambda loss: loss.reason not in OWN_FAULTS).model_copy()) if losses else None


def _first_failure(situation: Situation) -> Fault | None:
    reports = [(member, report) for member in situation.members if (report := situation.report_of(member))]
    failure = protocol.first_of(report.failure for _, report in reports if report.failure)
    if failure is None:
        return None
    member = next(member for member, report in reports if report.failure is failure)
    rank, exit_code, summary = failure.rank, failure.exit_code, failure.summary
    early = next(((member, report) for member, report in reports if report.finished_rank is not None), None)
    if failure.collateral and early is not None:
        member, rank, exit_code = early[0], early[1].finished_rank, 0
        summary = f"rank {rank} exited with code 0 while rank {failure.rank} still needed it"
    record = FailureRecord(
        reason=failure.reason,
        summary=summary,
        message=failure.message,
        rank=rank,
        pod=member.pod,
        node=member.node,
        exit_code=exit_code,
    )
    is_unseen = any(failure.rank in report.cut_off for _, report in reports)
    resumes = any(report.uses_library for _, report in reports)
    return Fault(record, failure.fatal, None if failure.collateral else failure.step, resumes, is_unseen)
