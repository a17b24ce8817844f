"""Finds stragglers for the status: ranks that are steadily slower than the others, and so hold all of them back."""

import statistics

from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.status import Straggler

MAX_NAMED = 8
# In every one of its samples. It then stays named while it is usually half as much slower.
_SLOWER_BY = 0.15
# Below both of these, the difference is noise or costs next to nothing.
_SHARE_OF_STEP = 0.05
_LEAST_SECONDS = 0.001


def note(situation: Situation) -> None:
    status = situation.status
    reports = [
        (member, each.progress)
        for member in situation.members
        if (each := situation.report_of(member)) and each.progress
    ]
    ranks = [(member, own) for member, progress in reports for own in progress.own_times]
    if len(ranks) < 2 or len(reports) < len(situation.members):
        return
    usual = statistics.median_low(own.usual for _, own in ranks)
    floor = max(_LEAST_SECONDS, _SHARE_OF_STEP * (reports[0][1].step_seconds or 0))
    named = {straggler.rank for straggler in status.stragglers}
    found = []
    for member, own in ranks if usual > 0 else ():
        seconds, margin = (own.usual, _SLOWER_BY / 2) if own.rank in named else (own.least or 0, _SLOWER_BY)
        if seconds - usual > max(floor, margin * usual):
            found.append(
                Straggler(rank=own.rank, pod=member.pod, node=member.node, slowdown=round(own.usual / usual, 2))
            )
    status.stragglers = sorted(found, key=lambda straggler: -straggler.slowdown)[:MAX_NAMED]
    for straggler in (each for each in status.stragglers if each.rank not in named):
        where = f"the node {straggler.node}" if straggler.node else straggler.pod
        slower = (
            f"takes {straggler.slowdown - 1:.0%} longer for a step than the median rank, and all others wait for it"
        )
        situation.events.append(Event("Straggler", f"rank {straggler.rank} on {where} {slower}", warning=True))
