"""Takes a profile of a running job, stores its traces, and says what holds the job back."""

import collections
import gzip
import json
import os
import statistics
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ddpjob.wire.visits import MAX_PROFILED_STEPS, Question, Trace
from ddpjob_operator.client.inside import traces
from ddpjob_operator.client.inside.visiting import Agents, after, for_each, member_of, read_exactly, world_size
from ddpjob_operator.errors import Error
from ddpjob_operator.lifecycle.ranks import in_words

_FIRST_RANKS, _MAX_RANKS = 16, 32
_TOP_OPERATIONS = 10
# A wait below this share of a step is not worth a word.
_NOTABLE = 0.2


@dataclass(frozen=True)
class RankProfile:
    rank: int
    step_seconds: float
    # Of its time, from 0 to 1.
    data_share: float
    peers_share: float
    # Perfetto opens it.
    trace: Path


@dataclass(frozen=True)
class Operation:
    name: str
    # Both for one step of one rank. The time is without that of the operations inside.
    calls: float
    seconds: float


@dataclass(frozen=True)
class Profile:
    # It covers the steps after `first_step`.
    first_step: int
    steps: int
    ranks: list[RankProfile]
    # The ten that took longest.
    operations: list[Operation]

    @property
    def finding(self) -> str:
        """What holds the job back, in a sentence."""
        if starved := [each for each in self.ranks if each.data_share >= _NOTABLE]:
            share, who = max(each.data_share for each in starved), in_words([each.rank for each in starved])
            return (
                f"the data loader is slow on {who}, and takes up to {share:.0%} of a step. Raise its num_workers, or "
                "make the dataset faster"
            )
        if not self.operations:
            return "the profiled processes ran no operation of torch. Under Hogwild, other processes do the steps"
        waits = [each.peers_share for each in self.ranks]
        if max(waits) < _NOTABLE:
            return "the ranks spend their time on their own work, and hardly wait for data or for each other"
        if slow := [each.rank for each in self.ranks if each.peers_share < max(waits) - _NOTABLE]:
            return f"the others wait up to {max(waits):.0%} of a step for {in_words(slow)}. Look at the work done there"
        return (
            f"the ranks wait {statistics.median(waits):.0%} of a step in collectives, for the network or for a rank "
            "that was not profiled. Time the network with `ddpjob doctor`, or do more work in each step"
        )


def take(
    agents: Agents, steps: int, ranks: Sequence[int], path: str | os.PathLike[str] | None, timeout: float
) -> Profile:
    job = agents.job
    if not 1 <= steps <= MAX_PROFILED_STEPS:
        raise Error(f"a profile has 1 to {MAX_PROFILED_STEPS} steps, and not {steps}")
    chosen = set(ranks) or {*range(min(world_size(job), _FIRST_RANKS)), *(each.rank for each in job.status.stragglers)}
    if len(chosen) > _MAX_RANKS:
        raise Error(f"a profile has up to {_MAX_RANKS} ranks, and not {len(chosen)}")
    ranks_by_pod = collections.defaultdict(list)
    for rank in sorted(chosen):
        ranks_by_pod[member_of(job, rank).pod].append(rank)
    folder = Path(path or f"{job.name}-profile-{datetime.now():%Y%m%d-%H%M%S}").expanduser()
    has_run_out, is_given_up = after(timeout), threading.Event()

    def fetch(pod: str) -> list[tuple[Trace, bytes]]:
        question = Question("profile", tuple(ranks_by_pod[pod]), steps)
        with agents.visit(pod, question, lambda: has_run_out() or is_given_up.is_set()) as (reply, stream):
            return [(trace, read_exactly(stream, trace.size, pod)) for trace in reply.traces]

    try:
        taken = [each for found in for_each(fetch, ranks_by_pod) for each in found]
    except TimeoutError:
        raise Error(
            f"the job has not made {steps} step(s) within {timeout:.0f} s. Ask for fewer steps, or see where it is "
            "with `ddpjob stacks`"
        ) from None
    finally:
        is_given_up.set()
    return _summarize(taken, folder)


def _summarize(taken: list[tuple[Trace, bytes]], folder: Path) -> Profile:
    ranks, calls, seconds = [], collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
    for trace, packed in taken:
        file, steps = folder / f"rank-{trace.rank}.json.gz", max(1, trace.steps)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(packed)
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror}. Name another folder") from None
        reading = traces.read(json.loads(gzip.decompress(packed).decode(errors="replace"), strict=False)["traceEvents"])
        waits = max(trace.data_seconds, reading.loader_seconds), reading.peers_seconds
        data, peers = (min(1.0, wait / trace.seconds) for wait in waits)
        ranks.append(RankProfile(trace.rank, trace.seconds / steps, data, peers, file))
        for name, (count, own) in reading.operations.items():
            calls[name] += count / steps / len(taken)
            seconds[name] += own / steps / len(taken)
    top = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_TOP_OPERATIONS]
    first = taken[0][0]
    return Profile(first.first_step, first.steps, ranks, [Operation(name, calls[name], seconds[name]) for name in top])
