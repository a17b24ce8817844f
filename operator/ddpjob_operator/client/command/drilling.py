"""`ddpjob doctor --full`: trains with and without faults on the user's cluster, and compares the two results."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ddpjob_operator.client.command import passing_job
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.client.job import Job, JobFailed
from ddpjob_operator.client.on_cluster import Client
from ddpjob_operator.client.request import JobOptions

_STEP = re.compile(r"drill: attempt (\d+) step (\d+) at (\S+)")
_CHECKSUM = re.compile(r"drill: checksum (\w+)")
_SECONDS = 600
# In the order in which they end the attempts.
_FAULTS = ("worker killed", "pod deleted")


class Step(NamedTuple):
    attempt: int
    number: int
    # By rank 0's clock. Its pod stays, so all times can be compared.
    time: float


@dataclass(frozen=True)
class Training:
    steps: list[Step]
    checksum: str | None


class Verdict(NamedTuple):
    has_passed: bool
    name: str
    details: str

    def __str__(self) -> str:
        return f"{'ok' if self.has_passed else 'FAILED':8}{self.name:15}{self.details}"


def drill(client: Client, options: JobOptions) -> list[Verdict]:
    """Raises JobFailed."""
    say("training with no fault")
    unbroken = _train(client, options, has_faults=False)
    say("training again, with a killed worker and a deleted pod")
    return list(compare(unbroken, _train(client, options, has_faults=True)))


def compare(unbroken: Training, broken: Training) -> Iterator[Verdict]:
    for attempt, fault in enumerate(_FAULTS, start=1):
        before = [step for step in broken.steps if step.attempt == attempt]
        after = next((step for step in broken.steps if step.attempt > attempt), None)
        if not before or after is None:
            yield Verdict(False, fault, "the job made no step before it, or none after it")
        elif after.number == 1:
            yield Verdict(False, fault, f"the job started over, and lost {before[-1].number} steps")
        else:
            pause, repeated = after.time - before[-1].time, before[-1].number - after.number + 1
            yield Verdict(True, fault, f"{pause:.2f} s to the next step, and {max(0, repeated)} step(s) repeated")
    checksums = f"{broken.checksum} with the faults, and {unbroken.checksum} without"
    yield Verdict(unbroken.checksum is not None and broken.checksum == unbroken.checksum, "same bits", checksums)


def _train(client: Client, options: JobOptions, has_faults: bool) -> Training:
    program = {"module": "ddpjob.drill", "args": ["--faults"] * has_faults, "activeDeadlineSeconds": _SECONDS}
    with passing_job.started(client, program, options) as name:
        if has_faults:
            _delete_last_pod(client, name)
        if (job := client.wait(name)).status.phase == "Failed":
            raise JobFailed(job)
        text = "\n".join(line.text for line in client.logs(name, follow=True, rank=0))
    steps = [Step(int(attempt), int(number), float(time)) for attempt, number, time in _STEP.findall(text)]
    return Training(sorted(set(steps)), found[1] if (found := _CHECKSUM.search(text)) else None)


def _delete_last_pod(client: Client, name: str) -> None:
    for job in client.watch(name):
        if _is_past_the_kill(job) and (attempt := job.status.current_attempt) is not None:
            client.connection.request("DELETE", f"{client.connection.core}/pods/{attempt.members[-1].pod}")
            return


def _is_past_the_kill(job: Job) -> bool:
    status = job.status
    return status.attempt > 1 and status.progress is not None and status.progress.step > status.recovery.furthest_step
