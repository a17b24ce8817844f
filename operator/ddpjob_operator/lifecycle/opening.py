"""Decides when the next attempt starts and which pods take part, and when a running one should stop for a resize."""

from ddpjob_operator.lifecycle import goodput, history, reporting, roster
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.status import AttemptRecord, Member, PodRecord

# How long an elastic job waits for more pods after one has arrived, so as not to resize for each.
GATHER_SECONDS = 10.0


def try_open(situation: Situation) -> None:
    status = situation.status
    ready = _ready_pods(situation)
    agents = [agent for record in ready if (agent := situation.nodes[record.name].agent)]
    carries_on = status.attempt > 0 and any(agent.attempt == status.attempt for agent in agents)
    if not _is_enough(situation, ready, waits_for_more=not carries_on) or any(agent.busy for agent in agents):
        return
    # An elastic job would start small, only to grow a moment later.
    if any(roster.is_being_checked(situation, record) for record in situation.seats):
        return
    if status.recovery.not_before is not None and situation.time < status.recovery.not_before:
        return
    all_listen = situation.spec.framework == "tensorflow"
    members = [
        Member(
            pod=record.name,
            address=agent.address,
            port=agent.port if all_listen else None,
            echo_port=agent.echo_port,
            node=situation.nodes[record.name].machine,
        )
        for record, agent in zip(ready, agents, strict=True)
    ]
    status.current_attempt = AttemptRecord(members=members, master_port=agents[0].port, start_time=situation.time)
    status.attempt, status.nodes, status.recovery.not_before = status.attempt + 1, len(members), None
    goodput.open_attempt(situation, status.current_attempt)
    history.open_attempt(situation)
    status.start_time = status.start_time or situation.time
    status.initial_nodes = status.initial_nodes or situation.spec.nodes
    situation.enter("Running", "Training", reporting.attempt_in_words(situation))
    situation.events.append(Event("AttemptStarted", status.message))


def has_enough_nodes(situation: Situation) -> bool:
    return len(_ready_pods(situation)) >= situation.spec.fewest_nodes


def should_resize(situation: Situation) -> bool:
    listed = {record.name for record in situation.seats}
    if any(member.finished for member in situation.members):  # the job is as good as done
        return False
    if roster.needs_new_group(situation) or any(member.pod not in listed for member in situation.members):
        return True
    ready = _ready_pods(situation)
    return len(ready) > len(situation.members) and _is_enough(situation, ready, waits_for_more=True)


def _ready_pods(situation: Situation) -> list[PodRecord]:
    return [record for record in situation.seats if roster.can_train(situation, record)]


def _is_enough(situation: Situation, ready: list[PodRecord], waits_for_more: bool) -> bool:
    if len(ready) == situation.spec.nodes:
        return True
    if len(ready) < situation.spec.fewest_nodes:
        return False
    last_arrival = max(record.ready_since or situation.time for record in ready)
    return not waits_for_more or situation.seconds_since(last_arrival) >= GATHER_SECONDS
