"""Sends a question to a job's agents and reads their replies. Such an exchange is called a visit.

`ddpjob/wire/visits.py` defines the questions, and says who may ask them.
"""

import contextlib
import io
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ddpjob.wire import protocol
from ddpjob.wire.visits import Question, Reply
from ddpjob_operator.client.job import Job
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.status import Member

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 32
# An agent that is at work sends a sign of life more often than this.
SILENCE_SECONDS = 20


class Stream(NamedTuple):
    """To an agent. A read gives up after SILENCE_SECONDS, until `set_timeout` says otherwise."""

    file: io.BufferedIOBase
    set_timeout: Callable[[float | None], None]


def members_of(job: Job) -> list[Member]:
    if (attempt := job.status.current_attempt) is None:
        why = f": {job.status.message}" * bool(job.status.message)
        raise Error(f"the job {job.name} has no workers just now, since it is {job.status.phase}{why}")
    return attempt.members


def world_size(job: Job) -> int:
    return len(members_of(job)) * job.spec.workers


def member_of(job: Job, rank: int) -> Member:
    if not 0 <= rank < world_size(job):
        raise Error(f"the job {job.name} has no rank {rank}. Its ranks are 0 to {world_size(job) - 1}")
    return members_of(job)[rank // job.spec.workers]


def for_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """At the same time, so that all nodes are seen at about one moment."""
    pool = ThreadPoolExecutor(_AT_ONCE, "ddpjob-visit")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Agents:
    job: Job
    # By the pod's name.
    connect: Callable[[str], Stream]

    @contextlib.contextmanager
    def visit(
        self, pod: str, question: Question, is_overdue: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[Reply, Stream]]:
        """What follows the reply can be read from the stream. Raises TimeoutError once `is_overdue`."""
        stream = self.connect(pod)
        try:
            with _explaining(pod):
                stream.file.write(f"{protocol.encode(question)}\n".encode())
                stream.file.flush()
                while (line := stream.file.readline()) == b"\n" and not is_overdue():
                    pass
            if line == b"\n":
                raise TimeoutError
            with _explaining(pod):
                reply = protocol.decode(Reply, line)
            if reply.problem is not None:
                raise Error(reply.problem)
            yield reply, stream
        finally:
            with contextlib.suppress(OSError):
                stream.file.close()

    def ask(self, pod: str, question: Question) -> Reply:
        with self.visit(pod, question) as (reply, _):
            return reply


def read_exactly(stream: Stream, size: int, pod: str) -> bytes:
    with _explaining(pod):
        if len(data := stream.file.read(size)) < size:
            raise ConnectionResetError
    return data


def after(seconds: float | None) -> Callable[[], bool]:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    return lambda: time.monotonic() > deadline


@contextlib.contextmanager
def _explaining(pod: str) -> Iterator[None]:
    try:
        yield
    except (OSError, protocol.MalformedMessage):
        raise Error(f"the agent of {pod} does not answer. Its node may be stuck or gone. Try again") from None
