"""What each agent should be doing. It follows from the stored status alone, so every operator says the same."""

import dataclasses
import json
from typing import Literal

from ddpjob.protocol import STOPPED_EXIT_CODE, Assignment, Directive
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.situation import Situation

_DISMISSED = Directive("exit", exit_code=STOPPED_EXIT_CODE)


def for_all(now: Situation) -> dict[str, Directive]:
    status = now.status
    if status.is_final:
        return _farewells(now)
    listed = {record.name for record in status.pods}
    directives = {name: Directive("wait") if name in listed else _DISMISSED for name in now.nodes}
    addresses = tuple(member.address for member in now.members)
    ports = tuple(member.port for member in now.members if member.port is not None)
    for rank, member in enumerate(now.members):
        if not member.gone:
            directives[member.pod] = _for_member(now, rank, addresses, ports)
    return directives


def _farewells(now: Situation) -> dict[str, Directive]:
    farewell = Directive("exit", exit_code=int(now.status.phase == "Failed"))
    directives = dict.fromkeys(now.nodes, farewell)
    if scribe := next((record.name for record in now.status.pods if roster.is_ready(now.nodes.get(record.name))), None):
        directives[scribe] = dataclasses.replace(farewell, final_status=json.dumps(now.status.as_json(), indent=2))
    return directives


def _for_member(now: Situation, rank: int, addresses: tuple[str, ...], ports: tuple[int, ...]) -> Directive:
    status, attempt = now.status, now.status.current_attempt
    assert attempt is not None
    timeout, ending = now.spec.failure_policy.hang_timeout_seconds, attempt.ending
    if ending is None or ending.step == "blame":
        full_nodes, furthest_step = status.initial_nodes or now.spec.nodes, status.recovery.furthest_step
        assignment = Assignment(
            rank, addresses, attempt.master_port, full_nodes, now.spec.fewest_nodes, furthest_step, ports
        )
        return Directive("run", status.attempt, assignment, timeout)
    saves = ending.step == "stop" and ending.saver == attempt.members[rank].pod
    action: Literal["save", "stop", "dump", "kill"] = "save" if saves else ending.step
    return Directive(action, status.attempt, hang_timeout_seconds=timeout)
