"""When an attempt opens, with whom, and when a running one should make way for another size."""

from ddpjob_operator.lifecycle import goodput, history, roster
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.status import AttemptRecord, Member, PodRecord

# How long an elastic job waits for more pods after one has arrived, so as not to resize for each.
GATHER_SECONDS = 10.0


def try_open(now: Situation) -> None:
    status = now.status
    ready = _ready_pods(now)
    agents = [agent for record in ready if (agent := now.nodes[record.name].agent)]
    carries_on = status.attempt > 0 and any(agent.attempt == status.attempt for agent in agents)
    if not _is_enough(now, ready, waits_for_more=not carries_on) or any(agent.busy for agent in agents):
        return
    if status.recovery.not_before is not None and now.now < status.recovery.not_before:
        return
    all_listen = now.spec.framework == "tensorflow"
    members = [
        Member(
            pod=record.name,
            address=agent.address,
            port=agent.port if all_listen else None,
            node=now.nodes[record.name].machine,
        )
        for record, agent in zip(ready, agents, strict=True)
    ]
    status.current_attempt = AttemptRecord(members=members, master_port=agents[0].port, start_time=now.now)
    status.attempt, status.nodes, status.recovery.not_before = status.attempt + 1, len(members), None
    goodput.open_attempt(now, status.current_attempt)
    history.open_attempt(now)
    status.start_time = status.start_time or now.now
    status.initial_nodes = status.initial_nodes or now.spec.nodes
    now.enter("Running", "Training", f"attempt {status.attempt} runs on {len(members)} of {now.spec.nodes} node(s)")
    now.events.append(Event("AttemptStarted", status.message))


def should_resize(now: Situation) -> bool:
    listed = {record.name for record in now.status.pods[: now.spec.nodes]}
    if any(member.finished for member in now.members):  # the job is as good as done
        return False
    if roster.needs_new_group(now) or any(member.pod not in listed for member in now.members):
        return True
    ready = _ready_pods(now)
    return len(ready) > len(now.members) and _is_enough(now, ready, waits_for_more=True)


def _ready_pods(now: Situation) -> list[PodRecord]:
    return [record for record in now.status.pods[: now.spec.nodes] if roster.is_ready(now.nodes.get(record.name))]


def _is_enough(now: Situation, ready: list[PodRecord], waits_for_more: bool) -> bool:
    if len(ready) == now.spec.nodes:
        return True
    if len(ready) < now.spec.fewest_nodes:
        return False
    last_arrival = max(record.ready_since or now.now for record in ready)
    return not waits_for_more or now.seconds_since(last_arrival) >= GATHER_SECONDS
