"""The lifecycle's data types.

A back end describes what it has observed with a `Job` and its `Node`s. `Situation` holds those together with a copy of
the status, which the rules change in turn during one call of `decide`.
"""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from ddpjob.wire.protocol import POLL_SECONDS, AgentState
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus, Member, Phase, PodRecord

# Several missed heartbeats, and well before Kubernetes marks a node NotReady.
SILENCE_SECONDS = 15.0
# Two missed heartbeats. They are enough where another member gets no answer either.
QUIET_SECONDS = 5.0
# It has missed no heartbeat.
FRESH_SECONDS = POLL_SECONDS + 1
_CRASH_SIGNALS = (signal.SIGILL, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)


class Cause(NamedTuple):
    reason: str
    message: str
    exit_code: int | None = None


def reason_for_exit(code: int) -> str:
    """Why a pod is lost whose agent has ended with `code`, in which a signal counts as 128 plus its number."""
    return "AgentCrashed" if code == 1 or code - 128 in _CRASH_SIGNALS else "PodLost"


@dataclass(frozen=True)
class Job:
    name: str
    uid: str
    generation: int
    spec: JobSpec


@dataclass(frozen=True)
class Node:
    """A pod, or a local agent process."""

    name: str
    machine: str | None = None
    # It was told to go, and may still be saving.
    deleted: bool = False
    ended: bool = False
    # Why it was deleted or has ended. Otherwise, why it has not started.
    cause: Cause | None = None
    # A scheduling gate holds it in a queue.
    gated: bool = False
    agent: AgentState | None = None
    # Counted from this operator's own start, so that an outage is not taken for a dead node.
    silent_seconds: float = 0.0
    # Its agent has no call open. A live one calls again at once.
    hung_up: bool = False
    # The lifecycle's own verdict, from a witness.
    missed: Cause | None = None


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False
    # More lines, for a console.
    details: str = ""


@dataclass
class Situation:
    job: Job
    status: JobStatus
    nodes: Mapping[str, Node]
    time: datetime
    events: list[Event] = field(default_factory=list)

    @property
    def spec(self) -> JobSpec:
        return self.job.spec

    @property
    def members(self) -> list[Member]:
        return self.status.current_attempt.members if self.status.current_attempt else []

    @property
    def seats(self) -> list[PodRecord]:
        """The pods that are meant to train, in rank order."""
        return [record for record in self.status.pods if not record.spare][: self.spec.nodes]

    @property
    def spares(self) -> list[PodRecord]:
        return [record for record in self.status.pods if record.spare][: self.spec.spares]

    def seconds_since(self, moment: datetime) -> float:
        return (self.time - moment).total_seconds()

    def report_of(self, member: Member) -> AgentState | None:
        """What the member's agent has said about the current attempt."""
        node = self.nodes.get(member.pod)
        agent = node.agent if node else None
        return agent if agent and agent.attempt == self.status.attempt else None

    def reports(self) -> list[AgentState]:
        return [report for member in self.members if (report := self.report_of(member))]

    def agents_at_work(self) -> list[AgentState]:
        """Of the attempt's members that have not finished. Between attempts, of its pods but the spares."""
        names = [member.pod for member in self.members if not (member.gone or member.finished)]
        if self.status.current_attempt is None:
            names = [record.name for record in self.status.pods if not record.spare]
        nodes = [node for name in names if (node := self.nodes.get(name))]
        heard = [node for node in nodes if not node.ended and node.silent_seconds <= SILENCE_SECONDS]
        return [node.agent for node in heard if node.agent]

    def enter(self, phase: Phase, reason: str, message: str) -> None:
        self.status.phase, self.status.reason, self.status.message = phase, reason, message

    def finish(self, phase: Phase, reason: str, message: str, details: str = "") -> None:
        self.enter(phase, reason, message)
        self.status.completion_time, self.status.current_attempt, self.status.nodes = self.time, None, 0
        self.events.append(Event(reason, message, phase == "Failed", details))
