"""Which pods a job should have. A pod that is lost gets a successor under a new name."""

import hashlib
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
    return None


def is_silent(node: Node) -> bool:
    return node.silent_seconds > SILENCE_SECONDS


def is_ready(node: Node | None) -> bool:
    """It is there to stay, and could start workers."""
    agent = node.agent if node else None
    return agent is not None and agent.ready and not agent.leaving and loss_of(node, True) is None


def note_arrivals(situation: Situation) -> None:
    for record in situation.status.pods:
        node = situation.nodes.get(record.name)
        record.seen |= node is not None
        if record.ready_since is None and is_ready(node):
            record.ready_since = situation.time


def needs_new_group(situation: Situation) -> bool:
    """Kueue fixes a group's size, and takes no replacement for a pod that seems to be running still."""
    if not situation.spec.scheduling.queue or not situation.status.pods:
        return False
    nodes = [(record, situation.nodes.get(record.name)) for record in situation.status.pods]
    silent = any(node and not node.ended and record.ready_since and is_silent(node) for record, node in nodes)
    return silent or len(situation.status.pods) != situation.spec.nodes


def disband(situation: Situation) -> None:
    situation.status.pods, situation.status.pod_group = [], None


def fill(situation: Situation) -> None:
    status, queue = situation.status, situation.spec.scheduling.queue
    if situation.spec.suspend or needs_new_group(situation):
        return
    del status.pods[situation.spec.nodes :]
    for index, record in enumerate(status.pods):
        node = situation.nodes.get(record.name)
        was_heard = record.ready_since is not None or (node is not None and node.agent is not None)
        loss = loss_of(node, was_heard) if record.seen else None
        if loss is None or (queue and node is not None and node.machine is not None and not node.ended):
            continue
        failed_start = record.ready_since is None and node is not None and node.ended and not node.deleted
        if failed_start and situation.time < record.since + timedelta(seconds=back_off(record.failed_starts + 2)):
            continue
        if loss.reason == "NodeLost" and node is not None:
            blame_machine(status.recovery, node.machine, faults=2)
        status.pods[index] = _new_record(situation, index, record.failed_starts + 1 if failed_start else 0)
        situation.events.append(Event("ReplacingPod", f"replacing {record.name}: {loss.message}", warning=True))
    status.pods += [_new_record(situation, index, 0) for index in range(len(status.pods), situation.spec.nodes)]
    if queue and status.pod_group is None:
        status.pod_group = status.pods[0].name


def move_away(situation: Situation, failure: FailureRecord) -> None:
    """From faulty hardware, where a restart in place would fail again. Kueue replaces only a pod that has ended."""
    for index, record in enumerate(situation.status.pods):
        if record.name == failure.pod and not situation.spec.scheduling.queue:
            blame_machine(situation.status.recovery, failure.node, faults=2)
            situation.status.pods[index] = _new_record(situation, index, 0)
            situation.events.append(Event("ReplacingPod", f"replacing {record.name}: its GPU is faulty", warning=True))


def replace_stuck(situation: Situation, pod: str, why: str) -> None:
    """A pod that still answers, but is of no more use. Under Kueue that takes a new group."""
    for index, record in enumerate(situation.status.pods):
        if record.name == pod:
            blame_machine(situation.status.recovery, situation.nodes[pod].machine, faults=2)
            situation.events.append(Event("ReplacingPod", f"replacing {pod}: {why}", warning=True))
            if situation.spec.scheduling.queue:
                disband(situation)
            else:
                situation.status.pods[index] = _new_record(situation, index, 0)


def to_create(situation: Situation) -> dict[int, str]:
    if situation.status.is_final or situation.spec.suspend:
        return {}
    return {index: record.name for index, record in enumerate(situation.status.pods) if not record.seen}


def to_delete(situation: Situation) -> list[str]:
    wanted = {record.name for record in situation.status.pods} | {
        member.pod for member in situation.members if not member.gone
    }

    def stays(node: Node) -> bool:
        if not situation.status.is_final:
            return node.name in wanted
        # A finished job keeps its pods for their logs. Their agents exit by themselves, if they ever started.
        was_placed = node.machine is not None or node.agent is not None
        return node.ended or (was_placed and not is_silent(node))

    return [node.name for node in situation.nodes.values() if not node.deleted and not stays(node)]


def _new_record(situation: Situation, index: int, failed_starts: int) -> PodRecord:
    situation.status.pods_named += 1
    # The count keeps names apart within a job, and the uid between two jobs of one name.
    suffix = f"{hashlib.sha256(situation.job.uid.encode()).hexdigest()[:5]}{situation.status.pods_named:x}"
    stem = situation.job.name.replace(".", "-")[:44].rstrip("-")
    return PodRecord(name=f"{stem}-{index}-{suffix}", since=situation.time, failed_starts=failed_starts)
