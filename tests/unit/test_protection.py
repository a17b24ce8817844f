"""What the status says a fault would cost, and what happens when a watched script stalls."""

import pytest

from ddpjob.agent.watch.stall import REASON
from ddpjob.wire.protocol import Failure, Progress, Protection
from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec.manifest import read_manifest
from support.manifests import HEAD
from support.world import World

EXACT, WATCHED = Protection(True, "it calls the library"), Protection(False, "it starts from the top")


def tell(world, **fields):
    for pod in world.pods.values():
        pod.set(**fields)
    return world.settle()


def watched(**spec):
    world = World(library=False, **spec)
    world.settle()
    tell(world, protection=WATCHED, progress=Progress(5, 0, 0, only_watched=True), looks_stalled=False)
    return world


def stall(world, *indexes):
    for index in indexes:
        found = Failure("Hung", f"rank {index} is stuck", "", time=0, rank=index, collateral=index == 0)
        world.pod(index).set(looks_stalled=True, stall=found)
    return world.settle(seconds=3)


def messages(world, reason):
    return [event.message for event in world.events if event.reason == reason]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({}, "no optimizer has stepped"),
        ({"protect": "off"}, "spec.protect is off"),
        ({"script": None, "command": ["true"]}, "a command is not watched"),
        ({"framework": "tensorflow"}, "TensorFlow"),
    ],
)
def test_a_job_that_is_not_seen_says_why(spec, reason):
    status = World(library=False, **spec).settle()
    assert (status.protection, reason in status.protection_reason) == ("None", True)


def test_one_inexact_node_makes_the_job_watched_for_good():
    world = World()
    world.settle()
    world.train()
    assert tell(world, protection=EXACT).protection == "Exact"
    world.pod(1).set(protection=Protection(False, "another batch"))
    world.settle()
    world.crash(world.pod(1))
    assert world.settle().attempt == 2
    status = tell(world, protection=EXACT)
    assert (status.protection, status.protection_reason) == ("Watched", "another batch")
    assert messages(world, "Inexact") == ["another batch"]


def test_steps_before_the_call_to_protect_do_not_lower_the_protection():
    world = watched()
    assert world.status.protection == "Watched"
    world.pod(0).set(protection=EXACT, uses_library=True, progress=Progress(1, 0, 1))
    world.settle()
    assert tell(world, protection=EXACT, uses_library=True, progress=Progress(1, 0, 1)).protection == "Exact"
    world.crash(world.pod(1))
    world.settle()
    assert tell(world, protection=WATCHED, progress=Progress(5, 0, 0, only_watched=True)).protection == "Exact"
    assert not messages(world, "Inexact")


def test_agents_of_an_earlier_release_promise_nothing():
    status = World().settle()
    assert (status.protection, "earlier release" in status.protection_reason) == ("Watched", True)


def test_a_stall_of_every_node_is_told_once_and_restarts_nothing():
    world = watched()
    stall(world, 0)
    assert not messages(world, "Stalled")
    stall(world, 1)
    world.restart_operator()
    assert (world.settle(seconds=5).phase, world.status.attempt) == ("Running", 1)
    assert [message.partition(".")[0] for message in messages(world, "Stalled")] == ["rank 1 is stuck"]
    conditions = tell(world, looks_stalled=False, stall=None).conditions
    assert [each.status for each in conditions if each.type == "Stalled"] == ["False"]


def test_restart_on_stall_makes_a_stall_a_hang():
    status = stall(watched(failurePolicy={"restartOnStall": True}), 0, 1)
    assert (status.attempt, status.restarts, status.last_failure.reason) == (2, 1, "Hung")


def test_ranks_that_are_stuck_in_a_step_count_only_once_every_node_says_so():
    world = World(failurePolicy={"restartOnStall": True})
    world.settle()
    world.train()
    stuck = Failure(REASON, "rank 0 is stuck", "", time=0, rank=0)
    world.pod(0).set(looks_stalled=True, stall=stuck)
    assert (world.settle(seconds=5).attempt, messages(world, "Stalled")) == (1, [])
    world.pod(1).set(looks_stalled=True, stall=stuck)
    status = world.settle(seconds=5)
    assert (status.attempt, status.last_failure.reason) == (2, "Hung")


def test_a_watched_script_that_starts_over_is_in_no_crash_loop():
    world = watched()
    for _ in range(4):
        world.crash(world.pod(1))
        world.settle(seconds=5)
        tell(world, protection=WATCHED, progress=Progress(5, 0, 0, only_watched=True))
    assert (world.status.phase, world.status.restarts) == ("Running", 4)


def test_a_bare_off_is_refused_with_the_fix():
    assert read_manifest(f'{HEAD}  protect: "off"\n'.encode(), "job.yaml").spec.protect == "off"
    with pytest.raises(InvalidJob, match=r"job\.yaml:7: .*put off in quotes"):
        read_manifest(f"{HEAD}  protect: off\n".encode(), "job.yaml")
