"""What a job does while its volume or its bucket takes nothing, or a kill does not end."""

from datetime import timedelta

import pytest

from ddpjob.wire.protocol import Checkpoint
from support.world import World

BUCKET = {"checkpoint": {"uri": "s3://bucket/job"}}
SILENT = {"checkpoint_problem": "the volume does not answer."}
REFUSED = {"checkpoint_problem": "the volume is full.", "unsaved_step": 2}
DELAYED = {"checkpoint_problem": "the bucket is away.", "committing": True}
MENDED = {"checkpoint_problem": None, "unsaved_step": None, "committing": False, "volume": "answers"}


def training(**spec):
    world = World(**spec)
    world.settle()
    world.train()
    world.train()
    world.pod(0).set(checkpoint=Checkpoint(1, "checkpoints/step-1-a1"))
    world.settle()
    return world


def condition(world):
    return next(each.status for each in world.status.conditions if each.type == "CheckpointsWritten")


def suspend(world):
    world.edit(suspend=True)


def fail_for_good(world):
    world.crash(world.pod(1), fatal=True)


def pass_deadline(world):
    world.edit(active_deadline_seconds=1)
    world.skip(1)


def finish_past_deadline(world):
    world.finish()
    pass_deadline(world)


def train(world):
    pass


BLOCKED = {**SILENT, "volume": "blocks", "committing": True}


@pytest.mark.parametrize(
    ("spec", "report", "then", "at_the_limit"),
    [
        ({}, BLOCKED, train, ("Failed", "StorageTimeout")),
        ({}, BLOCKED, World.finish, ("Failed", "StorageTimeout")),
        ({}, BLOCKED, fail_for_good, ("Failed", "FatalError")),
        ({}, BLOCKED, pass_deadline, ("Failed", "DeadlineExceeded")),
        ({}, BLOCKED, suspend, ("Suspended", "NotSaved")),
        ({}, REFUSED, suspend, ("Suspended", "NotSaved")),
        ({}, REFUSED, pass_deadline, ("Failed", "DeadlineExceeded")),
        ({"failurePolicy": {"storageTimeoutSeconds": 0}}, BLOCKED, train, ("Running", "WaitingForStorage")),
        (BUCKET, DELAYED, suspend, ("Running", "WaitingForStorage")),
        (BUCKET, DELAYED, World.finish, ("Running", "WaitingForStorage")),
        (BUCKET, DELAYED, fail_for_good, ("Failed", "FatalError")),
        (BUCKET, DELAYED, pass_deadline, ("Failed", "DeadlineExceeded")),
        (BUCKET, DELAYED, finish_past_deadline, ("Failed", "DeadlineExceeded")),
    ],
)
def test_a_job_says_that_it_waits_for_storage_and_keeps_its_pods_up_to_the_limit(spec, report, then, at_the_limit):
    world = training(**spec)
    world.pod(0).set(**report)
    then(world)
    world.settle()
    status = world.skip(590)
    assert (status.reason, condition(world), status.is_final) == ("WaitingForStorage", "False", False)
    assert report["checkpoint_problem"] in status.message
    assert [pod.node.deleted for pod in world.pods.values()] == [False, False]
    assert [event.reason for event in world.events].count("WaitingForStorage") == 1
    status = world.skip(10)
    assert (status.phase, status.reason, status.restarts) == (*at_the_limit, 0)
    if status.reason == "NotSaved":
        assert status.message.endswith("step 2 has no checkpoint, so a resume goes back to step 1")


@pytest.mark.parametrize(
    ("report", "then", "outcome"),
    [(BLOCKED, train, ("Running", "Training")), (REFUSED, suspend, ("Suspended", "Suspended"))],
)
def test_the_wait_ends_when_the_volume_is_mended(report, then, outcome):
    world = training()
    world.pod(0).set(**report)
    then(world)
    assert world.settle().reason == "WaitingForStorage"
    world.pod(0).set(**MENDED, checkpoint=Checkpoint(2, "checkpoints/step-2-a1"))
    world.settle()
    status = world.skip(9999)
    assert (status.phase, status.reason, status.attempt, condition(world)) == (*outcome, 1, "True")


def test_a_job_that_is_resumed_while_it_waits_carries_on_in_the_same_pods():
    world = training()
    world.pod(0).set(**REFUSED)
    suspend(world)
    world.settle()
    world.edit(suspend=False)
    assert (world.settle().reason, world.status.attempt, len(world.names_used)) == ("Training", 2, 2)


def test_a_suspension_between_two_attempts_keeps_the_pod_with_the_state():
    world = training()
    world.can_start = lambda pod: False
    world.end(world.pod(1), "PodLost")
    assert world.settle().current_attempt is None
    world.pod(0).set(**REFUSED)
    world.settle()
    suspend(world)
    assert (world.settle().reason, world.pod(0).node.deleted) == ("WaitingForStorage", False)


def test_a_refusal_holds_nothing_up_once_another_node_has_committed_that_step():
    world = training()
    world.pod(1).set(**REFUSED)
    world.pod(0).set(checkpoint=Checkpoint(2, "checkpoints/step-2-a1"))
    suspend(world)
    assert world.settle().reason == "Suspended"


@pytest.mark.parametrize("report", [{**SILENT, "volume": "silent"}, {"committing": True}])
def test_a_job_that_trains_on_or_commits_slowly_has_no_limit(report):
    world = training()
    world.pod(1).set(**report)
    if "committing" in report:
        world.finish()
    world.settle()
    assert (world.skip(9999).reason, condition(world) == "False") == ("Training", "volume" in report)


def test_the_condition_clears_for_a_script_that_never_commits():
    world = World(library=False, **BUCKET)
    world.settle()
    world.pod(0).set(checkpoint_problem="the bucket is away.")
    world.settle()
    assert condition(world) == "False"
    world.pod(0).set(checkpoint_problem=None)
    world.settle()
    assert condition(world) == "True"


@pytest.mark.parametrize("spec", [{}, {"scheduling": {"queue": "team"}}])
def test_a_pod_whose_workers_are_never_killed_is_replaced(spec):
    world = training(**spec)
    stuck = world.pod(1)
    stuck.ignores_kills = True
    world.crash(world.pod(0))
    assert world.settle(seconds=55).attempt == 1
    status = world.settle(seconds=10)
    assert (status.attempt, status.last_failure.reason, status.last_failure.pod) == (2, "NodeLost", stuck.name)
    assert stuck.node.deleted and stuck.name not in [member.pod for member in status.current_attempt.members]


def test_an_operators_outage_does_not_count_toward_a_kills_deadline():
    world = training()
    world.crash(world.pod(0))
    world.sync(world.pod(0))
    world.reconcile()
    assert world.status.current_attempt.ending.step == "kill"
    world.now += timedelta(hours=1)
    world.restart_operator()
    assert (world.settle().attempt, world.status.last_failure.reason) == (2, "WorkerCrashed")


@pytest.mark.parametrize(("has_shards", "is_written"), [(False, "True"), (True, "False")])
def test_a_second_nodes_refusal_counts_where_every_checkpoint_needs_its_shards(has_shards, is_written):
    world = training()
    world.pod(1).set(checkpoint_problem="the volume is full.", has_shards=has_shards)
    world.settle()
    assert condition(world) == is_written
