"""How far apart snapshots are."""

import math

import pytest

from ddpjob.session.cadence import Cadence, part_of
from ddpjob.session.group import Group
from ddpjob.wire.settings import JobSettings
from support.world import World


def interval(cost, now=0, part=1, **faults):
    cadence = Cadence(part, JobSettings(**faults), now=0)
    for seconds in (cost, 50 * cost, cost):  # one slow snapshot changes nothing
        cadence.note_snapshot(seconds, now)
    return cadence.due_at - now


@pytest.mark.parametrize("cost", [0.001, 0.03, 2])
def test_all_ranks_together_spend_under_1_percent_of_a_calm_job_and_5_at_most(cost):
    for size, local_size in ((1, 1), (4, 4), (2, 1), (12, 4)):
        parts = [part_of(Group(rank, size, rank % local_size, local_size, ())) for rank in range(size)]
        assert [rank for rank, part in enumerate(parts) if part] == [0, local_size][: size // local_size]
        assert sum(cost / interval(cost, part=part) for part in parts) == pytest.approx(0.009)
        assert sum(cost / interval(cost, part=part, recent_faults=40) for part in parts) == pytest.approx(0.05)


def test_under_frequent_faults_no_other_interval_loses_less_and_calm_brings_the_usual_one_back():
    def lost(seconds):
        return 0.03 / seconds + seconds / 2 / 30

    chosen = interval(0.03, recent_faults=4, recent_seconds=120)
    assert lost(chosen) < min(lost(0.95 * chosen), lost(1.05 * chosen))
    assert interval(0.03, now=3600, recent_faults=4, recent_seconds=120) == pytest.approx(interval(0.03))


def test_a_rank_that_has_no_room_takes_no_more():
    cadence = Cadence(1, JobSettings(), now=0)
    cadence.stop()
    cadence.note_snapshot(0.1, now=1)
    assert cadence.due_at == math.inf


def test_workers_hear_of_the_last_four_faults_and_a_resize_is_none():
    def told():
        return {(each.assignment.recent_faults, each.assignment.recent_seconds) for each in world.directives.values()}

    world = World(failurePolicy={"maxRestarts": 9})
    world.settle(99)
    world.edit(nodes=3)
    world.settle()
    assert (world.status.attempt, told()) == (2, {(0, 100)})
    for expected in ((1, 110), (2, 120), (3, 130), (4, 40), (4, 40)):
        world.train()
        world.settle(9)
        world.crash(world.pod(1))
        world.settle()
        assert told() == {expected}
