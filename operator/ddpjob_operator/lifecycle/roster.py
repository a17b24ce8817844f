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


def note_arrivals(now: Situation) -> None:
    for record in now.status.pods:
        node = now.nodes.get(record.name)
        record.seen |= node is not None
        if record.ready_since is None and is_ready(node):
            record.ready_since = now.now


def needs_new_group(now: Situation) -> bool:
    """Kueue fixes a group's size, and takes no replacement for a pod that seems to be running still."""
    if not now.spec.scheduling.queue or not now.status.pods:
        return False
    nodes = [(record, now.nodes.get(record.name)) for record in now.status.pods]
    silent = any(node and not node.ended and record.ready_since and is_silent(node) for record, node in nodes)
    return silent or len(now.status.pods) != now.spec.nodes


def disband(now: Situation) -> None:
    now.status.pods, now.status.pod_group = [], None


def fill(now: Situation) -> None:
    status, queue = now.status, now.spec.scheduling.queue
    if now.spec.suspend or needs_new_group(now):
        return
    del status.pods[now.spec.nodes :]
    for index, record in enumerate(status.pods):
        node = now.nodes.get(record.name)
        was_heard = record.ready_since is not None or (node is not None and node.agent is not None)
        loss = loss_of(node, was_heard) if record.seen else None
        if loss is None or (queue and node is not None and node.machine is not None and not node.ended):
            continue
        failed_start = record.ready_since is None and node is not None and node.ended and not node.deleted
        if failed_start and now.now < record.since + timedelta(seconds=back_off(record.failed_starts + 2)):
            continue
        if loss.reason == "NodeLost" and node is not None:
            blame_machine(status.recovery, node.machine, faults=2)
        status.pods[index] = _new_record(now, index, record.failed_starts + 1 if failed_start else 0)
        now.events.append(Event("ReplacingPod", f"replacing {record.name}: {loss.message}", warning=True))
    status.pods += [_new_record(now, index, 0) for index in range(len(status.pods), now.spec.nodes)]
    if queue and status.pod_group is None:
        status.pod_group = status.pods[0].name


def move_away(now: Situation, failure: FailureRecord) -> None:
    """From faulty hardware, where a restart in place would fail again. Kueue replaces only a pod that has ended."""
    for index, record in enumerate(now.status.pods):
        if record.name == failure.pod and not now.spec.scheduling.queue:
            blame_machine(now.status.recovery, failure.node, faults=2)
            now.status.pods[index] = _new_record(now, index, 0)
            now.events.append(Event("ReplacingPod", f"replacing {record.name}: its GPU is faulty", warning=True))


def to_create(now: Situation) -> dict[int, str]:
    if now.status.is_final or now.spec.suspend:
        return {}
    return {index: record.name for index, record in enumerate(now.status.pods) if not record.seen}


def to_delete(now: Situation) -> list[str]:
    wanted = {record.name for record in now.status.pods} | {member.pod for member in now.members if not member.gone}

    def stays(node: Node) -> bool:
        if not now.status.is_final:
            return node.name in wanted
        # A finished job keeps its pods for their logs. Their agents exit by themselves, if they ever started.
        was_placed = node.machine is not None or node.agent is not None
        return node.ended or (was_placed and not is_silent(node))

    return [node.name for node in now.nodes.values() if not node.deleted and not stays(node)]


def _new_record(now: Situation, index: int, failed_starts: int) -> PodRecord:
    now.status.pods_named += 1
    # The count keeps names apart within a job, and the uid between two jobs of one name.
    suffix = f"{hashlib.sha256(now.job.uid.encode()).hexdigest()[:5]}{now.status.pods_named:x}"
    stem = now.job.name.replace(".", "-")[:44].rstrip("-")
    return PodRecord(name=f"{stem}-{index}-{suffix}", since=now.now, failed_starts=failed_starts)
