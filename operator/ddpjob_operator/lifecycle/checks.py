"""Schedules node checks, which keep a faulty machine out of a job: which pods are checked, when, and with whom.

In a check, a pod that is not training times a matrix product, and an all-reduce with a partner. Pods are checked
together in rounds, so that `check_verdicts.py` can compare their times.
"""

from ddpjob.wire.protocol import Check, CheckResult
from ddpjob_operator.lifecycle import check_verdicts, roster
from ddpjob_operator.lifecycle.opening import GATHER_SECONDS
from ddpjob_operator.lifecycle.situation import Situation
from ddpjob_operator.spec.status import CheckGroup, CheckRecord, FailureRecord, PodRecord

# SIGILL, SIGBUS, SIGFPE and SIGSEGV, which hardware can cause.
_SUSPECT_EXIT_CODES = (132, 135, 136, 139)


def note(situation: Situation) -> None:
    """Takes up the pods that have become ready, and judges the open round once it is complete."""
    status = situation.status
    if not situation.spec.checks_nodes:
        status.check_groups = None
        for record in (record for record in status.pods if record.check):
            record.check = None
        return
    for record in status.pods:
        node = situation.nodes.get(record.name)
        if record.check is None and node is not None and node.agent is not None and roster.is_ready(node):
            is_new = node.agent.attempt == 0 and all(member.pod != record.name for member in situation.members)
            record.check = CheckRecord(state="Due" if is_new and node.agent.check_port else "Skipped")
    if not status.check_groups:
        return
    # A group that has lost a pod, also to an attempt, says nothing about the others. They are checked again.
    idle = {record.name for record in _idle(situation)}
    # A new operator has yet to hear them.
    idle |= {name for name, node in situation.nodes.items() if node.agent is None and not roster.loss_of(node, True)}
    idle &= {record.name for record in status.pods}
    groups = [group for group in status.check_groups if idle.issuperset(group.pods)]
    results = {pod: result for group in groups for pod in group.pods if (result := _result_of(situation, pod))}
    is_complete = all(_is_complete(group, results) for group in groups)
    status.check_groups = None if is_complete else groups
    if is_complete:
        check_verdicts.judge(situation, groups, results)


def suspect(situation: Situation, failure: FailureRecord) -> None:
    """After a fault that a node may have caused. Any other restart does not wait for a check."""
    is_repeated = situation.status.recovery.setbacks >= 2
    if failure.reason in ("NCCLError", "Hung") or failure.exit_code in _SUSPECT_EXIT_CODES or is_repeated:
        for record in situation.status.pods:
            node = situation.nodes.get(record.name)
            if record.name == failure.pod and record.check and node and node.agent and node.agent.check_port:
                record.check.state = "Due"


def begin_round(situation: Situation) -> None:
    status = situation.status
    if status.check_groups or situation.spec.suspend or not any(map(roster.is_due, status.pods)):
        return
    idle = _idle(situation)
    due = [record for record in idle if roster.is_due(record)]
    if not due or _awaits_peers(situation, due):
        return
    status.check_rounds = (status.check_rounds or 0) + 1
    passed = [record for record in idle if record.check and record.check.state == "Passed"]
    status.check_groups = [_group_of(situation, pods) for pods in _pair(due, passed, status.check_rounds)]


def orders(situation: Situation) -> dict[str, Check]:
    return {
        pod: Check(situation.status.check_rounds or 0, rank, len(group.pods), group.address, group.port)
        for group in situation.status.check_groups or ()
        for rank, pod in enumerate(group.pods)
    }


def _idle(situation: Situation) -> list[PodRecord]:
    members, attempts = {member.pod for member in situation.members}, situation.status.attempts
    was_alone = bool(attempts) and attempts[-1].nodes == 1

    def is_idle(record: PodRecord) -> bool:
        node = situation.nodes.get(record.name)
        if node is None or node.agent is None or not roster.is_ready(node) or record.dropped or record.name in members:
            return False
        # A failed check replaces the pod, and no other node has a lone node's state.
        return not node.agent.busy and not (node.agent.committing and was_alone)

    return [record for record in situation.status.pods if is_idle(record)]


def _result_of(situation: Situation, pod: str) -> CheckResult | None:
    agent = situation.nodes[pod].agent
    return agent.check if agent and agent.check and agent.check.number == situation.status.check_rounds else None


def _is_complete(group: CheckGroup, results: dict[str, CheckResult]) -> bool:
    """A node whose product has failed never comes to the all-reduce, so its partners are not awaited."""
    known = [results[pod] for pod in group.pods if pod in results]
    return len(known) == len(group.pods) or any(result.problem for result in known)


def _awaits_peers(situation: Situation, due: list[PodRecord]) -> bool:
    """Pods that were created together, or that the next attempt waits for anyway, unless they are long in coming."""
    created, is_waiting = {record.since for record in due}, situation.status.current_attempt is None
    coming = [
        record
        for record in situation.status.pods
        if record.ready_since is None and (record.since in created or (is_waiting and not record.spare))
    ]
    last_news = max(record.ready_since or record.since for record in due + coming)
    return bool(coming) and situation.seconds_since(last_news) < GATHER_SECONDS


def _pair(due: list[PodRecord], passed: list[PodRecord], number: int) -> list[list[PodRecord]]:
    """A failed all-reduce does not say whose fault it is, so each of its pods then gets another partner."""
    doubted = [record for record in due if record.check and record.check.link_findings]
    others = [record for record in due if not (record.check and record.check.link_findings)]
    helpers = list(passed)

    def with_helper(record: PodRecord) -> list[PodRecord]:
        if not helpers:
            return [record]
        former = record.check.partners if record.check else []
        helpers.remove(helper := min(helpers, key=lambda each: each.name in former))
        return [record, helper]

    if passed:
        groups = [with_helper(record) for record in doubted[: len(passed)]]
    elif len(doubted) == 1:
        groups, others = [], doubted + others
    else:
        turn = number % (len(doubted) or 1)
        groups = _in_twos(doubted[turn:] + doubted[:turn])
    if len(others) == 1:
        return [*groups, with_helper(others[0])]
    pairs = _in_twos(others)
    if len(others) % 2:
        pairs[-1].append(others[-1])
    return groups + pairs


def _in_twos(records: list[PodRecord]) -> list[list[PodRecord]]:
    return [records[first : first + 2] for first in range(0, len(records) - 1, 2)]


def _group_of(situation: Situation, pods: list[PodRecord]) -> CheckGroup:
    host = situation.nodes[pods[0].name].agent
    assert host is not None and host.check_port is not None
    return CheckGroup(pods=[record.name for record in pods], address=host.address, port=host.check_port)
