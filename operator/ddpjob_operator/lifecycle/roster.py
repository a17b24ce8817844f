"""Keeps `status.pods`, the list of pods that a job should have, and says which pods to create and to delete.

It also decides whether a pod is ready or lost. A lost pod is replaced by one with a new name.
"""

import hashlib
import itertools
from datetime import timedelta

from ddpjob_operator.lifecycle.restarts import back_off, blame_machine
from ddpjob_operator.lifecycle.situation import SILENCE_SECONDS, Cause, Event, Node, Situation
from ddpjob_operator.spec.status import FailureRecord, PodRecord


def loss_of(node: Node | None, was_heard: bool) -> Cause | None:
    """Why a pod that has existed cannot go on. `was_heard` says that its silence means something."""
    if node is None:
        return Cause("PodLost", "the pod was deleted")
    if node.deleted or node.ended:
        return node.cause or Cause("PodLost", "the pod was deleted" if node.deleted else "the pod ended")
    if was_heard and is_silent(node):
        return Cause("NodeLost", f"no word from the pod for {SILENCE_SECONDS:.0f} s")
    return node.missed


def is_silent(node: Node) -> bool:
    return node.silent_seconds > SILENCE_SECONDS


def is_unreachable(node: Node) -> bool:
    """Nothing more will be heard of it, from its agent or from its machine."""
    return is_silent(node) or (node.missed is not None and node.missed.reason == "NodeLost")


def is_ready(node: Node | None) -> bool:
    """It is there to stay, and could start workers."""
    agent = node.agent if node else None
    return agent is not None and agent.ready and not agent.leaving and loss_of(node, True) is None


def can_train(situation: Situation, record: PodRecord) -> bool:
    is_cleared = record.check is None or record.check.state in ("Passed", "Skipped")
    return is_ready(situation.nodes.get(record.name)) and record.dropped is None and is_cleared


def is_due(record: PodRecord) -> bool:
    return record.check is not None and record.check.state == "Due"


def is_being_checked(situation: Situation, record: PodRecord) -> bool:
    return is_due(record) and is_ready(situation.nodes.get(record.name))


def note_arrivals(situation: Situation) -> None:
    for record in situation.status.pods:
        node = situation.nodes.get(record.name)
        record.seen |= node is not None
        if record.ready_since is None and is_ready(node):
            record.ready_since = situation.time


def index_of(situation: Situation, record: PodRecord) -> int:
    return situation.status.pods.index(record) if record.index is None else record.index


def needs_new_group(situation: Situation) -> bool:
    """Kueue fixes a group's size, and takes no replacement for a pod that seems to be running still."""
    pods, spec = situation.status.pods, situation.spec
    if not spec.scheduling.queue or not pods:
        return False
    nodes = [(record, situation.nodes.get(record.name)) for record in pods if not record.spare]
    silent = any(node and not node.ended and record.ready_since and is_unreachable(node) for record, node in nodes)
    return silent or (len(nodes), len(pods)) != (spec.nodes, spec.pods)


def disband(situation: Situation) -> None:
    situation.status.pods, situation.status.pod_group = [], None


def fill(situation: Situation) -> None:
    status, queue = situation.status, situation.spec.scheduling.queue
    if situation.spec.suspend or needs_new_group(situation):
        return
    _resize(situation)
    for record in list(status.pods):
        node = situation.nodes.get(record.name)
        was_heard = record.ready_since is not None or (node is not None and node.agent is not None)
        loss = loss_of(node, was_heard) if record.seen else None
        if loss is None:
            continue
        if queue and node is not None and node.machine is not None and not node.ended:
            if record.spare:  # the job goes on in its group, and can wait for this pod's end
                record.dropped = record.dropped or loss.message
            continue
        failed_start = record.ready_since is None and node is not None and node.ended and not node.deleted
        if failed_start and situation.time < record.since + timedelta(seconds=back_off(record.failed_starts + 2)):
            continue
        if loss.reason == "NodeLost" and node is not None:
            blame_machine(status.recovery, node.machine, faults=2)
        successor = _replace(situation, record, record.dropped or loss.message)
        successor.failed_starts = record.failed_starts + 1 if failed_start else 0
    if queue and status.pod_group is None:
        status.pod_group = status.pods[0].name


def move_away(situation: Situation, failure: FailureRecord) -> None:
    """From faulty hardware, where a restart in place would fail again. Kueue replaces only a pod that has ended."""
    for record in list(situation.status.pods):
        if record.name == failure.pod and not situation.spec.scheduling.queue:
            blame_machine(situation.status.recovery, failure.node, faults=2)
            _replace(situation, record, "its GPU is faulty")


def replace_stuck(situation: Situation, pod: str, why: str) -> None:
    """A pod that still answers, but is of no more use. Under Kueue that takes a new group."""
    for record in list(situation.status.pods):
        if record.name == pod:
            blame_machine(situation.status.recovery, situation.nodes[pod].machine, faults=2)
            _replace(situation, record, why)
            if situation.spec.scheduling.queue:
                disband(situation)


def reject(situation: Situation, record: PodRecord, why: str) -> None:
    """A pod with no workers, whose machine is unfit."""
    blame_machine(situation.status.recovery, situation.nodes[record.name].machine, faults=2)
    if situation.spec.scheduling.queue:
        record.dropped = why
    else:
        _replace(situation, record, why)


def to_create(situation: Situation) -> dict[int, str]:
    if situation.status.is_final or situation.spec.suspend:
        return {}
    return {index_of(situation, record): record.name for record in situation.status.pods if not record.seen}


def to_delete(situation: Situation) -> list[str]:
    wanted = {record.name for record in situation.status.pods if record.dropped is None} | {
        member.pod for member in situation.members if not member.gone or member.missed == "closed"
    }
    if (unexplained := situation.status.recovery.unexplained) and unexplained.reason == "PodLost":
        wanted.add(unexplained.pod or "")  # its status is about to say why it ended

    def stays(node: Node) -> bool:
        if not situation.status.is_final:
            return node.name in wanted
        # A finished job keeps its pods for their logs. Their agents exit by themselves, if they ever started.
        was_placed = node.machine is not None or node.agent is not None
        return node.ended or (was_placed and not is_silent(node))

    return [node.name for node in situation.nodes.values() if not node.deleted and not stays(node)]


def _resize(situation: Situation) -> None:
    """A node that is no longer needed goes, and does not become a spare: it would bring back stale snapshots."""
    seats, spares = situation.seats, situation.spares
    if len(seats) + len(spares) == len(situation.status.pods) == situation.spec.pods:
        return
    for record in seats + spares:
        record.index = index_of(situation, record)
    taken = {record.index for record in seats + spares}
    free = (index for index in itertools.count() if index not in taken)
    seats += [_new_record(situation, next(free), None) for _ in range(len(seats), situation.spec.nodes)]
    spares += [_new_record(situation, next(free), True) for _ in range(len(spares), situation.spec.spares)]
    situation.status.pods = seats + spares


def _replace(situation: Situation, record: PodRecord, why: str) -> PodRecord:
    pods, successor = situation.status.pods, _new_record(situation, index_of(situation, record), record.spare)
    pods[pods.index(record)], successor.failed_checks = successor, record.failed_checks
    situation.events.append(Event("ReplacingPod", f"replacing {record.name}: {why}", warning=True))
    return successor


def _new_record(situation: Situation, index: int, spare: bool | None) -> PodRecord:
    situation.status.pods_named += 1
    # The count keeps names apart within a job, and the uid between two jobs of one name.
    suffix = f"{hashlib.sha256(situation.job.uid.encode()).hexdigest()[:5]}{situation.status.pods_named:x}"
    stem = situation.job.name.replace(".", "-")[:44].rstrip("-")
    return PodRecord(name=f"{stem}-{index}-{suffix}", since=situation.time, spare=spare, index=index)
