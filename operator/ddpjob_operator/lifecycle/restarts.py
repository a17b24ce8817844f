"""Applies `spec.failurePolicy` after a fault.

It decides whether the fault counts toward `maxRestarts`, how long the next attempt waits, and whether the job fails. It
also remembers which machines have had faults, so that new pods can avoid them.
"""

from datetime import timedelta

from ddpjob_operator.lifecycle import blame, history, repeats
from ddpjob_operator.lifecycle.blame import Fault
from ddpjob_operator.lifecycle.situation import Event, Situation
from ddpjob_operator.spec.job import MAX_RESTARTS_IN_WINDOW, FailurePolicy
from ddpjob_operator.spec.status import AttemptRecord, FailureRecord, JobStatus, Recovery, RepeatedError

CRASHES_WITHOUT_PROGRESS = 3
# Where a script does not resume by the library, an attempt that lasted this long is taken to have made progress.
HEALTHY_SECONDS = 60.0
MAX_BACK_OFF_SECONDS = 30.0
_MACHINES_REMEMBERED = 16
_NO_NEW_STEP = "CrashLoop", f"{CRASHES_WITHOUT_PROGRESS} crashes in a row without a new step"


def back_off(setbacks: int) -> float:
    return 0.0 if setbacks < 2 else min(MAX_BACK_OFF_SECONDS, 2.0 ** min(setbacks - 3, 10))


def blame_machine(recovery: Recovery, machine: str | None, faults: int) -> None:
    if machine is not None:
        known = recovery.node_faults
        if machine not in known and len(known) >= _MACHINES_REMEMBERED:
            del known[min(known, key=known.__getitem__)]
        known[machine] = known.get(machine, 0) + faults


def machines_to_avoid(status: JobStatus) -> list[str]:
    return sorted(machine for machine, faults in status.recovery.node_faults.items() if faults >= 2)


def is_fatal(situation: Situation) -> bool:
    """Whether closing the current attempt now would fail the job."""
    attempt = situation.status.current_attempt
    assert attempt is not None and attempt.ending is not None
    fault = blame.first_cause(situation, attempt.ending)
    return fault is not None and _reason_to_give_up(situation, attempt, fault) is not None


def judge(situation: Situation, attempt: AttemptRecord, fault: Fault | None) -> None:
    status, recovery = situation.status, situation.status.recovery
    give_up = fault and _reason_to_give_up(situation, attempt, fault)
    crashes, progressed = _crashes_in_a_row(situation, attempt, fault), _made_progress(situation, attempt)
    if status.progress is not None and not recovery.only_watched:
        recovery.furthest_step = max(recovery.furthest_step, status.progress.step)
    recovery.setbacks = (0 if progressed else recovery.setbacks) + (fault is not None)
    recovery.first_crash = (recovery.first_crash or (fault.record if fault else None)) if crashes else None
    recovery.crashes = crashes
    recovery.repeated_error = _repeated_error(situation, attempt, fault)
    if fault is None:
        return
    status.last_failure = fault.record
    if give_up:
        if give_up == _NO_NEW_STEP:
            status.last_failure = recovery.first_crash or fault.record
        situation.finish("Failed", give_up[0], f"{status.last_failure.summary} ({give_up[1]})", fault.details)
        return
    status.restarts += fault.counts
    if fault.counts:  # also without a window, which may be set later
        recovery.restart_times = [*recovery.restart_times, situation.time][-MAX_RESTARTS_IN_WINDOW:]
    if fault.record.reason != "NodeLost":  # which the roster has counted, when it replaced the pod
        blame_machine(recovery, fault.record.node, faults=1)
    recovery.not_before = situation.time + timedelta(seconds=back_off(recovery.setbacks))
    situation.enter("Restarting", fault.record.reason, fault.record.summary)
    limit = _limit_of(situation.spec.failure_policy)
    count = f"restart {_restarts_that_count(situation)} of {limit}" if fault.counts else "not counted"
    situation.events.append(Event(fault.record.reason, f"{status.message} ({count})", True, fault.details))


def count_late(situation: Situation, failure: FailureRecord) -> None:
    """For a fault that turns out to be the job's own after its attempt was judged."""
    status, policy = situation.status, situation.spec.failure_policy
    if failure.exit_code in policy.fatal_exit_codes:
        reason, why = "FatalExitCode", f"exit code {failure.exit_code} is in fatalExitCodes"
    elif _restarts_that_count(situation) >= policy.max_restarts:
        reason, why = "RestartLimitExceeded", f"maxRestarts is {_limit_of(policy)}"
    else:
        status.restarts += 1
        status.recovery.restart_times = [*status.recovery.restart_times, situation.time][-MAX_RESTARTS_IN_WINDOW:]
        count = f"restart {_restarts_that_count(situation)} of {_limit_of(policy)}"
        situation.events.append(Event(failure.reason, f"{failure.summary} ({count})", warning=True))
        return
    if status.current_attempt is not None:
        history.close_attempt(situation, failure.reason, failure.summary)
    situation.finish("Failed", reason, f"{failure.summary} ({why})")


def _reason_to_give_up(situation: Situation, attempt: AttemptRecord, fault: Fault) -> tuple[str, str] | None:
    policy = situation.spec.failure_policy
    if not fault.counts:
        return None
    if fault.fatal:
        return "FatalError", "a restart cannot cure this"
    if fault.record.exit_code in policy.fatal_exit_codes:
        return "FatalExitCode", f"exit code {fault.record.exit_code} is in fatalExitCodes"
    if _crashes_in_a_row(situation, attempt, fault) >= CRASHES_WITHOUT_PROGRESS:
        return _NO_NEW_STEP
    repeated = _repeated_error(situation, attempt, fault) if fault.step is not None else None
    if repeated and repeated.times >= repeats.LIMIT and policy.fails_on_repeated_error:
        return "CrashLoop", (
            f"the same exception came {repeated.times} times at step {repeated.step}, so a restart will not cure it. "
            "If one may, set failurePolicy.onRepeatedError: restart"
        )
    if _restarts_that_count(situation) >= policy.max_restarts:
        return "RestartLimitExceeded", f"maxRestarts is {_limit_of(policy)}"
    return None


def _restarts_that_count(situation: Situation) -> int:
    if (window := situation.spec.failure_policy.restart_window_seconds) is None:
        return situation.status.restarts
    # From the fault on, and not from now: a long wait for the last commit must not turn a failure into a restart.
    attempt = situation.status.current_attempt
    fault_at = attempt.ending.since if attempt and attempt.ending else situation.time
    return sum((fault_at - moment).total_seconds() < window for moment in situation.status.recovery.restart_times)


def _limit_of(policy: FailurePolicy) -> str:
    window = policy.restart_window_seconds
    return f"{policy.max_restarts}{f' within {window} s' if window else ''}"


def _repeated_error(situation: Situation, attempt: AttemptRecord, fault: Fault | None) -> RepeatedError | None:
    lasted_long = situation.seconds_since(attempt.start_time) > HEALTHY_SECONDS
    return repeats.counted(situation.status.recovery, fault, lasted_long)


def _crashes_in_a_row(situation: Situation, attempt: AttemptRecord, fault: Fault | None) -> int:
    if _made_progress(situation, attempt):
        return 0
    crashed = fault is not None and fault.counts and fault.record.reason != "Hung"
    return situation.status.recovery.crashes + (crashed and any(report.uses_library for report in situation.reports()))


def _made_progress(situation: Situation, attempt: AttemptRecord) -> bool:
    if situation.status.progress is None or situation.status.recovery.only_watched:
        return situation.seconds_since(attempt.start_time) > HEALTHY_SECONDS
    return situation.status.progress.step > situation.status.recovery.furthest_step
