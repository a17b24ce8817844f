import pytest

from ddpjob.wire.protocol import Neighbour
from support.world import World


def training(**spec):
    world = World(**{"spares": 1, **spec})
    world.settle(seconds=1)
    world.train()
    assert world.settle(seconds=1).phase == "Running"
    return world


def kill_agent(world):
    dead, dead.is_dead = world.pod(1), True
    world.pod(0).set(closed=(1,))
    return dead


@pytest.mark.parametrize("queue", ["", "q"])
def test_a_silent_node_that_answers_no_neighbour_is_given_up_after_5_s(queue):
    world = training(scheduling={"queue": queue})
    lost, spare = world.pod(1), world.spare().name
    lost.cut_off = True
    world.pod(0).set(unanswered=(1,))
    assert world.settle(seconds=3).current_attempt.ending is None
    status = world.settle(seconds=1)
    assert (status.attempt, status.last_failure.reason, status.restarts) == (2, "NodeLost", 0)
    assert (world.members()[1], lost.node.deleted, status.recovery.node_faults) == (
        spare,
        True,
        {} if queue else {"machine-1": 2},
    )


def test_silence_without_a_witness_still_takes_15_s():
    world = training()
    world.pod(1).cut_off = True
    assert world.settle(seconds=13).current_attempt.ending is None
    assert world.settle(seconds=2).attempt == 2


@pytest.mark.parametrize(("spec", "attempt"), [({}, 1), ({"minNodes": 1}, 2)])
def test_with_no_spare_only_a_job_that_can_shrink_gives_a_silent_node_up_early(spec, attempt):
    world = training(spares=0, **spec)
    world.pod(1).cut_off = True
    world.pod(0).set(unanswered=(1,))
    assert world.settle(seconds=13).attempt >= attempt
    assert (world.status.last_failure is None) == (attempt == 1)


@pytest.mark.parametrize("claim", ["closed", "unanswered"])
def test_nodes_that_lose_each_other_but_reach_the_operator_are_not_given_up(claim):
    world = training()
    for rank in (0, 1):
        world.pod(rank).set(**{claim: (1 - rank, 7)})
    assert (world.settle(seconds=30).attempt, world.status.current_attempt.ending) == (1, None)


def test_a_witness_that_is_silent_itself_does_not_count():
    world = training(spares=2)
    world.pod(0).set(unanswered=(1,))
    world.settle()
    world.pod(0).cut_off = world.pod(1).cut_off = True
    assert world.settle(seconds=13).current_attempt.ending is None


def test_after_a_partition_no_attempt_opens_until_the_witness_has_no_workers():
    world = training()
    witness, cut_off = world.pod(0), world.pod(1)
    cut_off.cut_off, witness.ignores_kills = True, True
    witness.set(unanswered=(1,))
    assert (world.settle(seconds=30).attempt, cut_off.works, witness.works) == (1, True, True)
    witness.ignores_kills = False
    assert world.settle().attempt == 2


def test_a_new_operator_counts_the_silence_from_its_own_start():
    world = training()
    world.pod(1).cut_off = True
    world.pod(0).set(unanswered=(1,))
    world.settle(seconds=3)
    world.restart_operator()
    assert world.settle(seconds=4).current_attempt.ending is None


def test_closed_connections_end_the_attempt_at_once_and_the_pod_stays_until_it_says_why():
    world = training()
    dead = kill_agent(world)
    status = world.settle()
    assert (status.attempt, status.last_failure.reason, dead.node.deleted) == (2, "PodLost", False)
    world.end(dead, "OOMKilled")
    status = world.settle(seconds=2)
    assert (status.attempt, status.restarts, dead.node.deleted) == (2, 1, True)
    assert (status.last_failure.reason, status.attempts[0].reason) == ("OOMKilled", "OOMKilled")


def test_a_pod_that_never_says_why_is_deleted_after_15_s():
    world = training()
    dead = kill_agent(world)
    assert (world.settle(seconds=16).restarts, dead.node.deleted) == (0, True)


def test_a_late_word_of_one_crash_too_many_fails_the_job():
    world = training(failurePolicy={"maxRestarts": 0})
    dead = kill_agent(world)
    world.settle()
    world.end(dead, "OOMKilled")
    assert world.settle().reason == "RestartLimitExceeded"
    assert not any(pod.works for pod in world.pods.values())


def test_with_no_pod_to_take_over_the_attempt_waits_for_the_cause():
    world = training(spares=0)
    world.can_start = lambda pod: False
    dead = kill_agent(world)
    assert (world.settle(seconds=5).last_failure, world.pod(0).works, len(world.names_used)) == (None, False, 3)
    world.end(dead, "OOMKilled")
    assert (world.settle().last_failure.reason, world.status.restarts) == ("OOMKilled", 1)


def test_each_node_pings_the_two_beside_it_and_no_agent_that_cannot_answer():
    world = World(nodes=4)
    world.reconcile()
    for pod in world.pods.values():
        world.sync(pod)
        pod.set(address=f"10.0.0.{pod.index}", echo_port=None if pod.index == 2 else 2000 + pod.index)
    world.settle()
    first, second = (world.directives[name].assignment.neighbours for name in world.members()[:2])
    assert first == (Neighbour(1, "10.0.0.1", 2001), Neighbour(3, "10.0.0.3", 2003))
    assert second == (Neighbour(0, "10.0.0.0", 2000),)
