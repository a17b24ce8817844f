"""Spares: pods that wait beside the job, and change places with a node that is missing.

A spare takes the very rank that is vacant, so every other node keeps its rank and the snapshots that go with it. It has
never been in an attempt, so it holds no stale state.
"""

from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.opening import GATHER_SECONDS
from ddpjob_operator.lifecycle.situation import FRESH_SECONDS, Event, Situation
from ddpjob_operator.spec.status import PodRecord, Spare


def promote(situation: Situation) -> None:
    pods = situation.status.pods
    if situation.spec.suspend or not situation.spares:
        return
    for rank, missing in enumerate(situation.seats):
        if not _is_vacant(situation, missing):
            continue
        able = [spare for spare in situation.spares if _can_take_over(situation, spare, missing)]
        if able:
            spare = min(able, key=lambda spare: _crowding(situation, spare))
            place = pods.index(spare)
            spare.index, missing.index = roster.index_of(situation, spare), roster.index_of(situation, missing)
            spare.spare, missing.spare = None, True
            pods[rank], pods[place] = spare, missing
            situation.events.append(Event("SpareUsed", f"the spare {spare.name} takes the place of node {rank}"))


def note(situation: Situation) -> None:
    records = [] if situation.status.is_final else situation.spares
    situation.status.spares = [_describe(situation, record) for record in records] or None


def _is_vacant(situation: Situation, record: PodRecord) -> bool:
    """A node that has trained keeps its place while it gets ready again or is checked, since it holds snapshots."""
    node = situation.nodes.get(record.name)
    if record.ready_since is None or _has_dropped_out(situation, record):
        return True
    return roster.is_due(record) and node is not None and node.agent is not None and node.agent.attempt == 0


def _has_dropped_out(situation: Situation, record: PodRecord) -> bool:
    is_lost = record.seen and roster.loss_of(situation.nodes.get(record.name), record.ready_since is not None)
    return bool(is_lost) or (record.check is not None and record.check.state == "Failed")


def _can_take_over(situation: Situation, spare: PodRecord, missing: PodRecord) -> bool:
    # A spare that has missed a heartbeat may be on the machine that was just lost.
    if not roster.can_train(situation, spare) or situation.nodes[spare.name].silent_seconds > FRESH_SECONDS:
        return False
    # Pods that start together are ready in any order. The nodes came first, and were spread over the machines.
    starts_too = missing.since == spare.since and not _has_dropped_out(situation, missing)
    return not starts_too or situation.seconds_since(spare.ready_since or situation.time) >= GATHER_SECONDS


def _crowding(situation: Situation, spare: PodRecord) -> int:
    """The nodes on its machine, with a missing one, whose machine may be what has failed."""
    machine = situation.nodes[spare.name].machine
    return sum(node.machine == machine for seat in situation.seats if (node := situation.nodes.get(seat.name)))


def _describe(situation: Situation, record: PodRecord) -> Spare:
    node = situation.nodes.get(record.name)
    spare = Spare(pod=record.name, node=node.machine if node else None, ready=roster.can_train(situation, record))
    if not spare.ready:
        cause = node.cause if node and (node.agent is None or node.ended) else None
        problem = node.agent.setup_problem if node and node.agent else None
        if record.check is not None and not problem:
            found = {"Due": "it is being checked", "Failed": f"it has failed its check: {record.check.message}"}
            problem = found.get(record.check.state)
        spare.message = record.dropped or problem or (f"{cause.reason}: {cause.message}" if cause else "it is starting")
    return spare
