"""Works out each agent's directive, which is its order from the operator: wait, run, save, kill, exit and so on.

Directives follow from the stored status alone. So an operator that has just taken over gives the same orders as the one
before it.
"""

import dataclasses
from typing import Literal

from ddpjob.wire.protocol import STOPPED_EXIT_CODE, Assignment, Directive, Neighbour
from ddpjob_operator.lifecycle import checks, history, roster
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import AttemptRecord

_DISMISSED = Directive("exit", exit_code=STOPPED_EXIT_CODE)


def for_all(situation: Situation) -> dict[str, Directive]:
    status = situation.status
    if status.is_final:
        return _farewells(situation)
    listed = {record.name for record in status.pods}
    orders = checks.orders(situation)
    directives = {
        name: Directive("wait", check=orders.get(name)) if name in listed else _DISMISSED for name in situation.nodes
    }
    if (attempt := status.current_attempt) is not None:
        first = _first_assignment(situation, attempt)
        for rank, member in enumerate(attempt.members):
            if not member.gone:
                assignment = dataclasses.replace(first, node_rank=rank, neighbours=_neighbours(attempt, rank))
                directives[member.pod] = _for_member(situation, attempt, assignment)
    return directives


def _farewells(situation: Situation) -> dict[str, Directive]:
    farewell = Directive("exit", exit_code=int(situation.status.phase == "Failed"))
    directives = dict.fromkeys(situation.nodes, farewell)
    if scribe := next(
        (record.name for record in situation.status.pods if roster.is_ready(situation.nodes.get(record.name))), None
    ):
        directives[scribe] = dataclasses.replace(farewell, final_status=situation.status.as_text())
    return directives


def _first_assignment(situation: Situation, attempt: AttemptRecord) -> Assignment:
    faults, seconds = history.recent_faults(situation)
    return Assignment(
        node_rank=0,
        addresses=tuple(member.address for member in attempt.members),
        master_port=attempt.master_port,
        full_nodes=situation.status.initial_nodes or situation.spec.nodes,
        min_nodes=situation.spec.fewest_nodes,
        furthest_step=situation.status.recovery.furthest_step,
        ports=tuple(member.port for member in attempt.members if member.port is not None),
        recent_faults=faults,
        recent_seconds=seconds,
    )


def _neighbours(attempt: AttemptRecord, rank: int) -> tuple[Neighbour, ...]:
    """In a ring, so that each node has two witnesses however large the job is."""
    members = attempt.members
    ranks = sorted({(rank - 1) % len(members), (rank + 1) % len(members)} - {rank})
    return tuple(Neighbour(each, members[each].address, port) for each in ranks if (port := members[each].echo_port))


def _for_member(situation: Situation, attempt: AttemptRecord, assignment: Assignment) -> Directive:
    status, timeout, ending = situation.status, situation.spec.failure_policy.hang_timeout_seconds, attempt.ending
    if ending is None or ending.step == "blame":
        return Directive("run", status.attempt, assignment, timeout)
    saves = ending.step == "stop" and ending.saver == attempt.members[assignment.node_rank].pod
    action: Literal["save", "stop", "dump", "kill"] = "save" if saves else ending.step
    return Directive(action, status.attempt, hang_timeout_seconds=timeout)
