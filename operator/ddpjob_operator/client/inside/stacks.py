"""Collects every rank's stack and groups equal ones, so that a rank that holds the others up stands out."""

import collections
from dataclasses import dataclass

from ddpjob.wire.visits import Question
from ddpjob_operator.client.inside.visiting import Agents, for_each, members_of
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.lifecycle.ranks import in_words

_BUSY, _WAITS = "running", "waiting for a peer"
_DEBUGGED = "waiting at a breakpoint"
# A state, and frames.
_Stack = tuple[str, tuple[str, ...]]


@dataclass(frozen=True)
class StackGroup:
    ranks: list[int]
    # "running", "waiting for a peer", "waiting at a breakpoint", or why there is no stack.
    state: str
    # Outermost first, as in a traceback.
    frames: list[str]
    # It is the likeliest to hold the others up.
    stands_out: bool = False

    @property
    def title(self) -> str:
        return f"{in_words(self.ranks)}: {self.state}"


def take(agents: Agents) -> list[StackGroup]:
    job, members = agents.job, members_of(agents.job)
    debugged = {each.rank for each in job.status.breakpoints or ()}

    def ask(node: int) -> dict[int, _Stack]:
        ranks = range(node * job.spec.workers, (node + 1) * job.spec.workers)
        found: dict[int, _Stack] = dict.fromkeys(ranks, ("not started, or not yet joined to its agent", ()))
        try:
            stacks = agents.ask(members[node].pod, Question("stacks")).stacks
        except Error as error:  # one node that is stuck may be just what the user is looking for
            if len(members) == 1 or (isinstance(error, Refused) and error.status in (401, 403)):
                raise
            return dict.fromkeys(ranks, (f"out of reach: {error}", ()))
        if job.spec.command and job.spec.workers > 1:  # until its workers join, a command has its node's number
            stacks = tuple(each for each in stacks if each.frames or len(stacks) > 1)
        return found | {each.rank: (_DEBUGGED if each.rank in debugged else each.state, each.frames) for each in stacks}

    ranks_by_stack = collections.defaultdict(list)
    for found in for_each(ask, range(len(members))):
        for rank, stack in found.items():
            ranks_by_stack[stack].append(rank)
    groups = [StackGroup(ranks, state, list(frames)) for (state, frames), ranks in ranks_by_stack.items()]
    return in_order(groups)


def in_order(groups: list[StackGroup]) -> list[StackGroup]:
    """Those that cannot run, then those that do, then those that wait. Among each, the fewest ranks come first."""

    def oddness(group: StackGroup) -> tuple[int, int]:
        return {_BUSY: 1, _WAITS: 2}.get(group.state, 0), len(group.ranks)

    first, *rest = sorted(groups, key=oddness)
    others = [group for group in rest if group.state != _WAITS]
    is_stopped = oddness(first)[0] == 0 and any(oddness(group)[0] for group in rest)
    is_awaited = first.state == _BUSY and bool(rest) and not others
    is_outnumbered = len(rest) == 1 and len(rest[0].ranks) > len(first.ranks)
    return [StackGroup(first.ranks, first.state, first.frames, is_stopped or is_awaited or is_outnumbered), *rest]
