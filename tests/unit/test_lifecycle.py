import math
from datetime import timedelta

import pytest

from ddpjob.wire.protocol import Checkpoint, Progress
from ddpjob_operator.lifecycle.situation import Cause
from support.world import World


def training(**spec):
    world = World(**spec)
    world.settle()
    world.train()
    assert world.settle().phase == "Running"
    return world


def crash_with_peer(world):
    world.crash(world.pod(0), collateral=True, earlier=1)
    world.crash(world.pod(1))


def hang(world):
    for index in (0, 1):
        world.pod(index).set(stalled=True)


def end_with_peer(reason):
    def fault(world):
        world.crash(world.pod(0))
        world.end(world.pod(1), reason)

    return fault


def cut_off(world):
    world.pod(1).cut_off = True


@pytest.mark.parametrize(
    ("fault", "reason", "counts", "replaced"),
    [
        (crash_with_peer, "WorkerCrashed", True, False),
        (hang, "Hung", True, False),
        (end_with_peer("OOMKilled"), "OOMKilled", True, True),
        (end_with_peer("DiskLimitExceeded"), "DiskLimitExceeded", True, True),
        (end_with_peer("AgentCrashed"), "AgentCrashed", True, True),
        (end_with_peer("PodLost"), "PodLost", False, True),
        (lambda world: world.pod(1).mark(deleted=True), "PodLost", False, True),
        (lambda world: world.pod(1).mark(deleted=True, cause=Cause("Preempted", "drain")), "Preempted", False, True),
        (lambda world: world.pods.pop(world.pod(1).name), "PodLost", False, True),
        (cut_off, "NodeLost", False, True),
    ],
)
def test_the_fault_table(fault, reason, counts, replaced):
    world = training()
    first, second = (world.pod(index).name for index in (0, 1))
    fault(world)
    status = world.settle(seconds=17)
    assert (status.phase, status.attempt, status.restarts) == ("Running", 2, counts)
    assert (status.last_failure.reason, status.last_failure.pod, status.last_failure.node) == (
        reason,
        second,
        "machine-1",
    )
    assert (world.pod(0).name, world.pod(1).name != second) == (first, replaced)


def test_an_attempt_waits_for_all_pods_and_says_why_one_is_stuck():
    world = World()
    world.can_start = lambda pod: pod.index == 0
    assert world.settle(seconds=60).message == "1 of 2 pod(s) are ready"
    world.pod(1).mark(cause=Cause("ImagePullBackOff", "no such image"))
    assert (world.settle().phase, world.status.reason) == ("Pending", "ImagePullBackOff")


def test_success_waits_for_every_rank_and_for_the_last_commit():
    world = training()
    world.pod(1).set(outcome="succeeded")
    world.pod(0).set(outcome="succeeded", committing=True)
    assert world.settle().phase == "Running"
    world.pod(0).set(committing=False, checkpoint=Checkpoint(1, "checkpoints/step-1-a1"))
    status = world.settle()
    assert (status.phase, status.last_checkpoint.path) == ("Succeeded", "job-uid/checkpoints/step-1-a1")
    assert {each.type: each.status for each in status.conditions} == {
        "Running": "False",
        "Succeeded": "True",
        "CheckpointsWritten": "True",
    }


def test_a_broken_connection_waits_a_moment_for_its_cause():
    world = training()
    world.crash(world.pod(0), collateral=True)
    world.settle()
    assert world.pod(1).works
    world.crash(world.pod(1))
    assert world.settle().last_failure.rank == 1


def test_a_rank_that_exits_early_is_named():
    world = training()
    world.pod(1).set(outcome="succeeded", finished_rank=1)
    world.crash(world.pod(0), collateral=True)
    failure = world.settle().last_failure
    assert (failure.rank, failure.exit_code) == (1, 0)


def test_one_busy_node_keeps_the_others_from_counting_as_hung():
    world = training()
    world.pod(1).set(stalled=True)
    assert world.settle(seconds=20).attempt == 1


def test_a_frozen_worker_is_a_hang_whatever_the_other_nodes_say():
    world = training()
    world.pod(1).set(stalled=True, has_frozen_worker=True)
    assert world.settle(seconds=20).attempt == 2


@pytest.mark.parametrize(
    ("spec", "details", "reason", "attempts"),
    [
        ({"failurePolicy": {"maxRestarts": 0}}, {}, "RestartLimitExceeded", 1),
        ({"library": False}, {}, "RestartLimitExceeded", 6),
        ({}, {}, "CrashLoop", 3),
        ({"failurePolicy": {"fatalExitCodes": [42]}}, {"exit_code": 42}, "FatalExitCode", 1),
        ({}, {"fatal": True}, "FatalError", 1),
    ],
)
def test_when_a_job_gives_up_and_that_it_stays_failed(spec, details, reason, attempts):
    world = World(**spec)
    while not world.settle(seconds=5).is_final:
        world.crash(world.pod(1), message=f"crash {world.status.attempt}", **details)
    status = world.status
    assert (status.phase, status.reason, status.attempt, status.restarts) == ("Failed", reason, attempts, attempts - 1)
    assert status.last_failure.message == f"crash {1 if reason == 'CrashLoop' else attempts}"
    world.edit(nodes=3, suspend=True)
    assert world.settle(seconds=5) == status


def test_restarts_back_off_until_there_is_a_new_step():
    world, waits = training(failurePolicy={"maxRestarts": 99}), []
    for progress in [False] * 9 + [True]:
        world.train() if progress else None
        attempt = world.status.attempt
        world.settle()
        world.end(world.pod(1), "PodLost")
        since = world.now
        while world.settle().attempt == attempt:
            world.now += timedelta(seconds=0.5)
        waits.append((world.now - since).total_seconds())
    assert waits == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, 0]


def test_a_leaving_pod_is_replaced_at_once_and_a_node_that_stays_saves():
    world = training()
    leaving = world.pod(0)
    leaving.mark(deleted=True)
    world.reconcile()
    assert world.pod(0) is not leaving
    assert (world.directives[leaving.name].action, world.directives[world.pod(1).name].action) == ("stop", "save")


def test_a_planned_stop_waits_for_rank_0_to_finish_the_saved_step_but_not_for_ever():
    world = training(checkpoint={"saveTimeoutSeconds": 9})
    leaving = world.pod(0)
    leaving.set(progress=Progress(1, 0, passed_step=0))
    leaving.mark(deleted=True)
    world.settle(seconds=8)
    assert leaving.works
    assert world.settle(seconds=2).attempt == 2


def test_a_job_that_finishes_during_a_planned_stop_is_not_run_again():
    world = training()
    world.edit(nodes=1)
    world.reconcile()
    world.finish()
    world.pod(0).set(committing=True)
    assert world.settle().attempt == 1
    world.pod(0).set(committing=False)
    assert world.settle().phase == "Succeeded"


def test_an_elastic_job_carries_on_and_grows_back():
    world = training(nodes=3, minNodes=2)
    world.can_start = lambda pod: False
    world.pod(0).mark(deleted=True)
    assert (world.settle().phase, world.status.nodes) == ("Running", 2)
    world.can_start = lambda pod: True
    assert (world.settle().nodes, world.status.restarts, world.status.attempt) == (3, 0, 3)


def test_an_elastic_job_gives_its_pods_a_moment_before_it_starts_small():
    world = World(minNodes=1)
    world.can_start = lambda pod: pod.index == 1
    assert world.settle(seconds=8).phase == "Pending"
    assert (world.settle(seconds=2).nodes, world.status.initial_nodes) == (1, 2)


def test_scaling_up_keeps_training_until_the_new_pods_are_ready_and_scaling_down_frees_pods():
    world = training()
    world.can_start = lambda pod: pod.index < 3
    world.edit(nodes=4)
    assert (world.settle(seconds=20).attempt, world.status.phase) == (1, "Running")
    world.can_start = lambda pod: True
    assert world.settle().nodes == 4
    world.edit(nodes=1)
    assert (world.settle().nodes, len(world.pods), world.status.restarts, world.status.last_failure) == (1, 1, 0, None)


def test_a_suspended_job_frees_its_pods_only_after_its_commit():
    world = training()
    world.pod(0).set(committing=True)
    world.edit(suspend=True)
    assert (world.settle().phase, len(world.pods)) == ("Running", 2)
    world.pod(0).set(committing=False)
    assert (world.settle().phase, len(world.pods)) == ("Suspended", 0)
    world.edit(suspend=False)
    assert (world.settle().phase, world.status.attempt, world.status.restarts) == ("Running", 2, 0)


def test_an_operator_outage_is_not_a_dead_node():
    world = training()
    world.now += timedelta(hours=1)
    world.restart_operator()
    assert (world.settle(seconds=20).attempt, world.status.last_failure) == (1, None)


def test_a_pod_that_cannot_start_is_replaced_ever_more_slowly():
    world = World(nodes=1)
    world.can_start = lambda pod: world.end(pod, "NoPython")
    assert world.settle(seconds=120).reason == "NoPython"
    assert 5 <= len(world.names_used) <= 10


def test_a_job_that_gets_only_some_pods_gives_them_back_and_says_why():
    world = World(failurePolicy={"startTimeoutSeconds": 30})
    world.can_start = lambda pod: pod.index == 0 or pod.mark(cause=Cause("Unschedulable", "no GPU"))
    assert world.settle(seconds=28).phase == "Pending"
    status = world.settle(seconds=3)
    assert (status.phase, status.reason) == ("Failed", "StartTimeout")
    assert "no GPU" in status.message
    assert all(pod.node.ended for pod in world.pods.values())


def test_time_in_a_queue_or_suspended_counts_toward_no_limit():
    world = World(activeDeadlineSeconds=30, failurePolicy={"startTimeoutSeconds": 10}, scheduling={"queue": "team"})
    world.can_start = lambda pod: pod.mark(gated=True)
    assert world.settle(seconds=100).reason == "Queued"
    world.can_start = lambda pod: pod.mark(gated=False) or True
    world.settle(seconds=20)
    world.edit(suspend=True)
    world.settle(seconds=100)
    world.edit(suspend=False)
    assert world.settle(seconds=7).phase == "Running"
    assert world.settle(seconds=3).reason == "DeadlineExceeded"


def test_a_queued_job_replaces_a_pod_within_its_group_and_resizes_into_a_new_one():
    world = training(scheduling={"queue": "team"})
    group, leaving, staying = world.status.pod_group, world.pod(0), world.pod(1)
    leaving.mark(deleted=True)
    world.reconcile()
    assert world.pod(0) is leaving, "Kueue would delete a replacement for a pod that still runs"
    assert (world.settle().attempt, world.status.pod_group, world.pod(1)) == (2, group, staying)
    world.edit(nodes=3)
    assert (world.settle().nodes, staying.name in world.pods) == (3, False)
    assert world.status.pod_group != group


def test_every_tensorflow_worker_gets_its_agents_fresh_port_from_the_stored_status():
    def ports_told():
        return {directive.assignment.ports for directive in world.directives.values()}

    world = training(framework="tensorflow", gpusPerNode=4)
    assert (world.job.spec.workers, ports_told()) == (1, {(1000, 1000)})
    world.pod(1).set(port=2000)
    crash_with_peer(world)
    assert (world.settle().attempt, ports_told()) == (2, {(1001, 2000)})
    world.restart_operator()
    assert (world.settle().attempt, ports_told()) == (2, {(1001, 2000)})


def test_a_job_that_names_no_framework_has_no_ports_in_its_status():
    world = training()
    assert all("port" not in member for member in world.status.as_json()["currentAttempt"]["members"])
    assert {directive.assignment.ports for directive in world.directives.values()} == {()}


def test_values_that_json_cannot_hold_reach_the_status_as_text():
    world = training()
    world.pod(0).set(progress=Progress(1, 0, 1, {"loss": math.nan}))
    world.pod(1).set(progress=Progress(1, 0, 1, {"loss": 1.0, "norm": -math.inf}))
    assert world.settle().progress.metrics == {"loss": "nan", "norm": "-inf"}
