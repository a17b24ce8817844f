import itertools

import pytest

from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.lifecycle.restarts import machines_to_avoid
from support.world import World

BAD = "machine-1"


def is_bad(pod):
    return pod.node.machine == BAD


def wrong(pod, _):
    return {"product_seconds": None, "problem": "its product is wrong", "is_wrong": True} if is_bad(pod) else {}


def broken(pod, group):
    """Its partners wait for it in vain."""
    if is_bad(pod):
        return {"product_seconds": None, "problem": "its product has failed"}
    return None if any(map(is_bad, group)) else {}


def slow(pod, _):
    return {"product_seconds": 0.04} if is_bad(pod) else {}


def bad_link(_, group):
    return {"link_problem": "gives a wrong sum"} if len(group) > 1 and any(map(is_bad, group)) else {}


def slow_link(_, group):
    return {"all_reduce_seconds": 1.0} if len(group) > 1 and any(map(is_bad, group)) else {}


def sound(*_):
    return {}


def checked(finds, **spec):
    """Every new pod gets a machine of its own."""
    world, machines = World(**{"preflight": True, **spec}), itertools.count()
    world.finds, world.machine_for = finds, lambda _: f"machine-{next(machines)}"
    return world


@pytest.mark.parametrize("spec", [{}, {"minNodes": 1}, {"spares": 1}, {"scheduling": {"queue": "q"}}], ids=str)
@pytest.mark.parametrize(
    ("finds", "nodes", "words"),
    [
        *((wrong, nodes, "is wrong") for nodes in (2, 5)),
        *((broken, nodes, "has failed") for nodes in (2, 3)),
        *((slow, nodes, "4.0 times as long") for nodes in (2, 5)),
        *((bad_link, nodes, "wrong sum") for nodes in (3, 4, 7)),
        (slow_link, 6, "10 times as long"),
    ],
)
def test_the_one_bad_node_is_named_replaced_and_avoided_before_the_first_attempt(finds, nodes, words, spec):
    world = checked(finds, nodes=nodes, **spec)
    status = world.settle(seconds=15)
    assert (status.phase, status.attempt, status.nodes, status.restarts) == ("Running", 1, nodes, 0)
    assert not any(map(is_bad, world.pods.values()))
    assert (machines_to_avoid(status), [each.node for each in status.failed_checks]) == ([BAD], [BAD])
    (event,) = world.said("CheckFailed")
    assert BAD in event and words in event


@pytest.mark.parametrize("nodes", [2, 4])
def test_a_spare_whose_sum_was_wrong_does_not_pass_by_being_checked_alone(nodes):
    world = checked(bad_link, nodes=nodes, spares=1)
    world.machine_for = lambda _: BAD if len(world.names_used) == nodes + 1 else f"other-{len(world.names_used)}"
    status = world.settle(seconds=15)
    assert (status.phase, [each.node for each in status.failed_checks]) == ("Running", [BAD])
    assert not any(map(is_bad, world.pods.values()))


def test_a_lone_member_is_not_checked_while_it_commits_the_only_copy():
    world = checked(sound, minNodes=1)
    world.can_start = lambda pod: pod.index == 1
    world.settle(seconds=25)
    lone, world.finds = world.pod(1), wrong
    world.crash(lone, exit_code=139)
    lone.set(committing=True)
    assert (world.settle(seconds=2).failed_checks, lone.node.deleted) == (None, False)
    lone.set(committing=False)
    assert world.settle(seconds=2).failed_checks


def test_sound_nodes_take_one_round_and_the_job_says_that_it_waits_for_it():
    world = checked(lambda *_: None, nodes=4, spares=1)
    assert (world.settle().reason, world.status.spares[0].message) == ("Checking", "it is being checked")
    assert [len(group.pods) for group in world.status.check_groups] == [2, 3]
    world.restart_operator()
    world.finds = sound
    assert (world.settle().attempt, world.status.check_rounds, world.status.spares[0].ready) == (1, 1, True)


def test_a_node_that_is_slow_once_or_only_somewhat_stays():
    times = iter([0.1, 0.025])
    world = checked(lambda pod, _: {"product_seconds": next(times)} if is_bad(pod) else {})
    assert (world.settle(seconds=2).attempt, world.status.check_rounds, world.status.pods_named) == (1, 2, 2)


def test_a_partner_that_is_lost_in_a_check_is_no_finding():
    world = checked(lambda pod, _: {"link_problem": "has failed"} if pod.index == 0 else None)
    world.settle()
    del world.pods[world.pod(1).name]
    world.finds = sound
    assert (world.settle(seconds=2).attempt, world.status.failed_checks) == (1, None)


@pytest.mark.parametrize(
    ("finds", "phase", "reason"), [(wrong, "Failed", "CheckFailed"), (slow, "Running", "Training")]
)
def test_replacement_ends_after_three_pods(finds, phase, reason):
    world = World(preflight=True)  # where a successor gets the same machine
    world.finds = finds
    status = world.settle(seconds=30)
    assert (status.phase, status.reason, status.pods_named) == (phase, reason, 5)


def test_a_spare_that_keeps_failing_is_left_idle_and_never_trains():
    world = World(nodes=1, spares=1)
    world.finds = wrong
    status = world.settle(seconds=30)
    assert (status.phase, status.attempt, status.pods_named) == ("Running", 1, 5)
    assert status.spares[0].message == "it has failed its check: its product is wrong"
    del world.pods[world.pod(0).name]
    assert (world.settle(seconds=2).attempt, is_bad(world.pod(0))) == (2, False)


def test_a_new_spare_is_compared_with_the_nodes_that_train():
    world = checked(lambda pod, _: {"product_seconds": 1.0} if pod.node.machine == "machine-3" else {}, spares=1)
    world.settle(seconds=1)
    del world.pods[world.spare().name]
    status = world.settle(seconds=5)
    assert (status.attempt, status.spares[0].node, status.spares[0].ready) == (1, "machine-4", True)


@pytest.mark.parametrize(
    ("failure", "is_suspect"),
    [({"reason": "NCCLError"}, True), ({"exit_code": 139}, True), ({"exit_code": 137}, False), ({}, False)],
)
def test_only_a_suspect_node_is_checked_after_a_fault(failure, is_suspect):
    world = checked(sound, spares=1)
    world.settle(seconds=1)
    world.train()
    world.finds, members, spare = wrong, world.members(), world.spare().name
    world.crash(world.pod(1), **failure)
    assert world.settle(seconds=2).attempt == 2
    assert world.members() == ([members[0], spare] if is_suspect else members)


def test_a_suspect_that_passes_keeps_its_place():
    world = checked(sound, spares=1, minNodes=1)
    world.settle(seconds=11)
    members = world.members()
    world.crash(world.pod(1), reason="NCCLError")
    assert (world.settle(seconds=2).attempt, world.status.check_rounds, world.members()) == (2, 2, members)


@pytest.mark.parametrize(
    ("finds", "spec"), [(wrong, {}), (wrong, {"spares": 1, "preflight": False}), (None, {"spares": 1})]
)
def test_no_check_is_ordered_unasked_or_of_an_agent_that_cannot_run_one(finds, spec):
    world = World(**spec)
    world.finds = finds
    assert (world.settle(seconds=1).attempt, world.status.check_rounds) == (1, None)


def test_checks_can_be_turned_off_while_they_hold_the_job_up():
    world = checked(lambda *_: None)
    assert world.settle().reason == "Checking"
    world.edit(preflight=False)
    assert world.settle().attempt == 1


def test_checks_are_refused_where_there_may_be_no_torch():
    with pytest.raises(InvalidJob, match=r"preflight.*needs a PyTorch script"):
        World(framework="tensorflow", preflight=True)
