"""failurePolicy.restartWindowSeconds."""

import pytest

from ddpjob_operator.errors import Error
from ddpjob_operator.spec.status import JobStatus
from support.world import World


def crash_after(world, *gaps):
    for gap in gaps:
        world.settle()
        world.train()
        world.skip(gap)
        world.crash(world.pod(0))
        world.settle()
    return world.status


@pytest.mark.parametrize(
    ("window", "limit", "gaps", "phase", "restarts"),
    [
        (None, 2, [9999, 9999, 9999], "Failed", 2),
        (100, 2, [9999] * 7, "Running", 7),
        (100, 2, [10, 10, 10], "Failed", 2),
        (100, 2, [10, 50, 49], "Failed", 2),
        (100, 2, [10, 50, 50], "Running", 3),
        (100, 2, [10, 10, 500, 10, 10], "Failed", 4),
        (100, 0, [9999], "Failed", 0),
    ],
)
def test_only_restarts_within_the_window_count(window, limit, gaps, phase, restarts):
    policy = {"maxRestarts": limit, **({"restartWindowSeconds": window} if window else {})}
    status = crash_after(World(failurePolicy=policy), *gaps)
    assert (status.phase, status.restarts) == (phase, restarts)
    if phase == "Failed":
        assert status.message.endswith(f"(maxRestarts is {limit}{f' within {window} s' if window else ''})")


def test_a_lost_pod_takes_no_place_in_the_window():
    world = World(failurePolicy={"maxRestarts": 1, "restartWindowSeconds": 100})
    world.settle()
    world.end(world.pod(1), "PodLost")
    assert crash_after(world, 1).phase == "Running"
    assert world.events[-2].message.endswith("(restart 1 of 1 within 100 s)")


@pytest.mark.parametrize(("has_times", "phase"), [(True, "Failed"), (False, "Running")])
def test_a_window_may_be_set_later_also_on_a_job_that_an_earlier_release_stored(has_times, phase):
    world = World(failurePolicy={"maxRestarts": 2})
    stored = crash_after(world, 1, 1).as_json()
    if not has_times:
        del stored["recovery"]["restartTimes"]
    world.status = JobStatus.model_validate(stored)
    world.set_policy(restart_window_seconds=100)
    assert crash_after(world, 1).phase == phase


def test_the_status_keeps_as_many_times_as_the_highest_limit_needs():
    world = World(nodes=1, failurePolicy={"maxRestarts": 100, "restartWindowSeconds": 1000})
    status = crash_after(world, 1, 1, 2000, *[1] * 100)
    assert (status.phase, status.restarts, len(status.recovery.restart_times)) == ("Failed", 102, 100)
    with pytest.raises(Error, match="100 at most with restartWindowSeconds"):
        World(failurePolicy={"maxRestarts": 101, "restartWindowSeconds": 1000})
