"""Judges the results of a round of node checks (see `checks.py`), and has a pod that fails them replaced.

A pod whose matrix product is wrong fails at once. Any other finding, such as a slow product or a failed all-reduce, may
be chance or the fault of its partner in the all-reduce. So it must come again before the pod fails.
"""

import statistics
from collections.abc import Mapping

from ddpjob.wire.protocol import CheckResult
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.status import CheckGroup, CheckRecord, FailedCheck, PodRecord

# Times are the best of many tries, which crowded cores hardly change. A busy sibling thread can double them.
_PRODUCT_SLOWER_BY = 3.0
_LINK_SLOWER_BY, _LINK_SLOWER_SECONDS = 5.0, 0.1
# In a row, for one place in the job. After that the cause is hardly one machine.
MAX_REPLACEMENTS = 3
_FAILURES_KEPT = 8
_MAX_MESSAGE = 500

_Results = Mapping[str, CheckResult]


def judge(situation: Situation, groups: list[CheckGroup], results: _Results) -> None:
    records = {record.name: record for record in situation.status.pods}
    checks = {name: record.check for name, record in records.items() if record.check}
    due = {pod for pod in results if checks[pod].state == "Due"}
    for pod in due:
        checks[pod].product_seconds = results[pod].product_seconds
        checks[pod].all_reduce_seconds = results[pod].all_reduce_seconds or checks[pod].all_reduce_seconds
    for group in groups:
        own = {pod: _own_finding(pod, results[pod], checks) for pod in group.pods if pod in results}
        link = _link_finding(group, results, checks)
        is_explained = any(own.values())
        for pod, finding in own.items():
            record, check, result = records[pod], checks[pod], results[pod]
            if pod not in due:
                check.state = "Due" if finding else check.state
            elif finding:
                check.own_findings += 1
                if result.is_wrong or check.own_findings >= 2:
                    _fail(situation, record, finding, is_only_slow=result.problem is None)
            elif len(group.pods) == 1 and check.link_findings:
                doubt = (
                    f"its all-reduce with {' and '.join(check.partners)} was faulty, and has no partner to try again"
                )
                _fail(situation, record, doubt, is_only_slow=False)
            elif link is None:
                check.state, check.own_findings, check.link_findings, record.failed_checks = "Passed", 0, 0, None
            elif not is_explained:
                check.link_findings, check.partners = check.link_findings + 1, [p for p in group.pods if p != pod]
                has_sound_partner = due.isdisjoint(check.partners)
                if check.link_findings >= (2 if has_sound_partner else 3):
                    is_only_slow = not any(results[each].link_problem for each in group.pods)
                    _fail(situation, record, f"its all-reduce with {' and '.join(check.partners)} {link}", is_only_slow)
    if passed := sum(checks[pod].state == "Passed" for pod in due):
        situation.events.append(Event("ChecksPassed", f"{passed} pod(s) have passed their checks"))


def why_hopeless(situation: Situation) -> str | None:
    """Too few pods are left that could ever train."""
    staying = [record for record in situation.status.pods if record.dropped is None]
    failed = [record for record in staying if record.check and record.check.state == "Failed"]
    if not failed or situation.spec.pods - len(failed) >= situation.spec.fewest_nodes:
        return None
    assert failed[0].check is not None
    return (
        f"{MAX_REPLACEMENTS + 1} pods in a row have failed their check. The last is {failed[0].name}: "
        f"{failed[0].check.message}. Mend those nodes or keep the job off them, or set preflight: false"
    )


def _own_finding(pod: str, result: CheckResult, checks: Mapping[str, CheckRecord]) -> str | None:
    if result.problem or not result.product_seconds:
        return result.problem
    peers = [check.product_seconds for name, check in checks.items() if name != pod and check.product_seconds]
    if peers and (ratio := result.product_seconds / statistics.median_low(peers)) > _PRODUCT_SLOWER_BY:
        return f"its matrix product takes {ratio:.1f} times as long as on its peers"
    return None


def _link_finding(group: CheckGroup, results: _Results, checks: Mapping[str, CheckRecord]) -> str | None:
    known = [results[pod] for pod in group.pods if pod in results]
    if len(known) < len(group.pods) or (len(known) > 1 and any(result.problem for result in known)):
        return "has not run"
    if problem := next((result.link_problem for result in known if result.link_problem), None):
        return problem
    seconds = max(result.all_reduce_seconds or 0 for result in known)
    peers = [each.all_reduce_seconds for name, each in checks.items() if name not in group.pods]
    if (usual := statistics.median_low([each for each in peers if each] or [0])) <= 0:
        return None
    is_slow = seconds > max(_LINK_SLOWER_BY * usual, usual + _LINK_SLOWER_SECONDS)
    return f"takes {seconds / usual:.0f} times as long as those of other pairs" if is_slow else None


def _fail(situation: Situation, record: PodRecord, finding: str, is_only_slow: bool) -> None:
    status, machine, check = situation.status, situation.nodes[record.name].machine, record.check
    assert check is not None
    check.state, check.message = "Failed", finding[:_MAX_MESSAGE]
    failed = FailedCheck(pod=record.name, node=machine, message=check.message, time=situation.time)
    status.failed_checks = [*(status.failed_checks or ()), failed][-_FAILURES_KEPT:]
    record.failed_checks = (record.failed_checks or 0) + 1
    is_last = record.failed_checks > MAX_REPLACEMENTS
    where = f"{record.name} on the node {machine}" if machine else record.name
    fate = f". It is {'used' if is_only_slow else 'left idle'}, since {MAX_REPLACEMENTS} replacements have not helped"
    message = f"{where} has failed its check: {check.message}{fate * is_last}"
    situation.events.append(Event("CheckFailed", message, warning=True))
    if not is_last:
        roster.reject(situation, record, "it has failed its check")
    elif is_only_slow:
        check.state = "Skipped"
