"""Where the time goes, and who holds the others back, in the simulated world."""

import dataclasses

import pytest

from ddpjob.wire.protocol import OwnTime, Progress, Timing
from support.world import World


def report(world, step, **fields):
    for index in range(world.status.nodes):
        world.pod(index).set(progress=Progress(step, 0, step, **fields), can_pause=True)


def parts(world):
    goodput = world.status.goodput.as_json()
    named = {name.removesuffix("Seconds"): seconds for name, seconds in goodput.items() if name != "ratio"}
    assert 2 * named["wall"] == pytest.approx(sum(named.values()))
    return named


def test_the_parts_add_up_through_a_crash_a_new_operator_and_a_suspension():
    world = World()
    world.can_start = lambda pod: False
    world.settle(4)  # 5 s
    world.can_start = lambda pod: True
    world.settle(11)
    report(world, 100, timing=Timing(0, start=2, useful=7, data=2, snapshot=0.5, repeated=0))
    world.settle()
    assert parts(world) == {
        "wall": 16.5,
        "useful": 7,
        "startup": 7,
        "data": 2,
        "snapshot": 0.5,
        "recovery": 0,
        "repeated": 0,
    }

    world.crash(world.pod(1))
    world.settle(9)
    world.restart_operator()
    assert world.directives == {}
    world.settle()
    assert {each.assignment.furthest_step for each in world.directives.values()} == {100}
    report(world, 200, timing=Timing(90, start=1, useful=7, data=1, snapshot=0, repeated=1))
    world.settle()
    after_the_crash = {
        "wall": 27,
        "useful": 14,
        "startup": 7,
        "data": 3,
        "snapshot": 0.5,
        "recovery": 1.5,
        "repeated": 1,
    }
    assert (parts(world), world.status.last_recovery_seconds) == (after_the_crash, 1.5)
    assert world.status.goodput.ratio == pytest.approx(14 / 27, abs=1e-4)

    world.edit(suspend=True)
    suspended = world.settle(2)
    assert world.settle(100) == suspended
    world.edit(suspend=False)
    world.settle(2)
    report(world, 200, timing=Timing(200, start=2, useful=0.5, data=0, snapshot=0, repeated=0))
    world.finish()
    status = world.settle()
    assert parts(world) == after_the_crash | {"wall": 30, "useful": 14.5, "startup": 9.5}
    timeline = [(each.first_step, each.last_step, each.reason) for each in status.attempts]
    assert timeline == [(0, 100, "WorkerCrashed"), (90, 200, "Suspending"), (200, 200, "Succeeded")]
    assert status.restarts_by_reason == {"WorkerCrashed": 1, "Suspending": 1}


def test_a_script_without_the_library_has_attempts_and_no_goodput():
    world = World(library=False, failurePolicy={"maxRestarts": 99})
    for _ in range(25):
        world.settle(31)
        world.crash(world.pod(0))
    status = world.settle(31)
    assert (status.goodput, [each.attempt for each in status.attempts]) == (None, list(range(7, 27)))


@pytest.mark.parametrize(
    ("usual", "slow", "is_named"),
    [
        (0.1, OwnTime(1, 0.13, least=0.125), True),
        (0.1, OwnTime(1, 0.13, least=None), False),  # too early to tell
        (0.1, OwnTime(1, 0.2, least=0.1), False),  # not steadily
        (0.1, OwnTime(1, 0.11, least=0.11), False),
        (0.0002, OwnTime(1, 0.0006, least=0.0006), False),  # it costs next to nothing
    ],
)
def test_a_rank_is_named_once_if_it_is_steadily_and_clearly_slower(usual, slow, is_named):
    world = World(nodes=3)
    world.settle()

    def run_with(own_time):
        for index in range(3):
            own = own_time if index == 1 else OwnTime(index, usual, usual)
            world.pod(index).set(progress=Progress(5, 0, 5, step_seconds=2 * usual, own_times=(own,)))
        return [(each.rank, each.node) for each in world.settle(2).stragglers]

    assert run_with(slow) == [(1, "machine-1")] * is_named
    assert run_with(dataclasses.replace(slow, least=usual)) == [(1, "machine-1")] * is_named
    assert run_with(OwnTime(1, usual, usual)) == []
    events = [event.message for event in world.events if event.reason == "Straggler"]
    assert [message[:47] for message in events] == ["rank 1 on the node machine-1 takes 30% longer f"] * is_named
