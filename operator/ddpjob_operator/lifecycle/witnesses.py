"""Declares a pod lost before the usual wait for its heartbeats is over, if another pod has lost contact with it too.

Agents ping their neighbours. A witness is a pod of the attempt that reports a missing neighbour, and that the operator
still hears. Its workers are killed before the next attempt opens, and the old attempt can make no step without them. So
even if the missing pod is only cut off, two attempts never train at once.
"""

import dataclasses

from ddpjob.wire.protocol import AgentState
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.situation import FRESH_SECONDS, QUIET_SECONDS, Cause, Node, Situation
from ddpjob_operator.spec.status import Member

_CAUSES = {
    "closed": Cause("PodLost", "the agent has closed its connections to the operator and to another node"),
    "unanswered": Cause("NodeLost", f"no word from the pod for {QUIET_SECONDS:.0f} s, and no answer to another node"),
}


def hear(situation: Situation) -> None:
    """A verdict is stored, so that it holds until the attempt is closed."""
    members = situation.members
    for witness in members:
        report = situation.report_of(witness)
        if report is None or not (report.closed or report.unanswered) or not _is_credible(situation, witness):
            continue
        for rank in {*report.closed, *report.unanswered} & set(range(len(members))):
            if members[rank] is not witness and (node := situation.nodes.get(members[rank].pod)):
                _judge(situation, members[rank], node, rank, report)
    if verdicts := {member.pod: _CAUSES[member.missed] for member in members if member.missed}:
        situation.nodes = {
            name: dataclasses.replace(node, missed=verdicts.get(name)) for name, node in situation.nodes.items()
        }


def _is_credible(situation: Situation, witness: Member) -> bool:
    is_heard = situation.nodes[witness.pod].silent_seconds <= FRESH_SECONDS
    return is_heard and not (witness.gone or witness.missed or witness.finished)


def _judge(situation: Situation, member: Member, node: Node, rank: int, report: AgentState) -> None:
    # A pod that is leaving closes its connections as planned, and Kubernetes will say why it went.
    is_leaving = node.deleted or node.ended or (node.agent is not None and node.agent.leaving)
    if member.missed or member.gone or member.finished or is_leaving:
        return
    if rank in report.closed and node.hung_up:
        member.missed = "closed"
    elif rank in report.unanswered and node.silent_seconds > QUIET_SECONDS and _can_go_on(situation):
        member.missed = "unanswered"


def _can_go_on(situation: Situation) -> bool:
    """A job that must wait for a new pod gains little by haste, and loses much if the node was only held up."""
    has_spare = any(roster.can_train(situation, record) for record in situation.spares)
    return has_spare or len(situation.members) > situation.spec.fewest_nodes
