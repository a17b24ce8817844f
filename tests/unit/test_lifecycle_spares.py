import pytest

from ddpjob_operator.cluster import gangs
from ddpjob_operator.lifecycle.situation import Cause
from support.world import World


def training(**spec):
    """From here on no new pod starts, so only a spare can help."""
    world = World(**{"spares": 1, **spec})
    world.settle(seconds=1)
    world.train()
    assert world.settle(seconds=1).phase == "Running"
    world.can_start = lambda pod: False
    return world


def vanish(world, pod):
    del world.pods[pod.name]


def cut_off(world, pod):
    pod.cut_off = True


LOSSES = [vanish, cut_off, lambda _, pod: pod.mark(deleted=True), lambda world, pod: world.end(pod, "OOMKilled")]


@pytest.mark.parametrize("lose", LOSSES)
@pytest.mark.parametrize("spec", [{}, {"minNodes": 1}, {"scheduling": {"queue": "q"}}], ids=str)
@pytest.mark.parametrize(("nodes", "rank"), [(1, 0), (3, 0), (3, 1)])
def test_a_spare_takes_the_lost_rank_and_the_lost_pod_comes_back_as_the_spare(lose, spec, nodes, rank):
    world = training(nodes=nodes, **spec)
    members, group, lost = world.members(), world.status.pod_group, world.pod(rank)
    members[rank] = world.spare().name
    lose(world, lost)
    status = world.settle(seconds=17 if lose is cut_off else 0)
    assert (status.phase, status.attempt, world.members(), status.pod_group) == ("Running", 2, members, group)
    assert [spare.ready for spare in status.spares] == [False]
    world.can_start, lost.cut_off = lambda pod: True, False
    status = world.settle(seconds=3)
    assert (status.attempt, [spare.ready for spare in status.spares], world.spare().index) == (2, [True], rank)
    assert (len(world.pods), len(world.said("SpareUsed"))) == (nodes + 1, 1)


def test_a_spare_takes_over_from_a_faulty_gpu():
    world = training()
    spare = world.spare().name
    world.crash(world.pod(1), reason="ECCError")
    assert (world.settle().attempt, world.members()[1]) == (2, spare)


@pytest.mark.parametrize("lose", LOSSES)
@pytest.mark.parametrize("queue", ["", "q"])
def test_a_lost_spare_is_replaced_and_the_job_trains_on(lose, queue):
    world = training(scheduling={"queue": queue})
    lost, world.can_start = world.spare(), lambda pod: True
    lose(world, lost)
    world.settle(seconds=17)
    lost.cut_off = False
    status = world.settle(seconds=3)
    assert (status.attempt, status.last_failure, status.spares[0].ready) == (1, None, True)
    assert lost.name not in world.pods


def test_a_crash_leaves_the_spare_alone_also_while_the_node_gets_ready_again():
    world = training()
    members = world.members()
    world.crash(world.pod(0))
    world.pod(0).set(ready=False)
    assert world.settle(seconds=20).current_attempt is None
    world.pod(0).set(ready=True)
    assert (world.settle().attempt, world.members()) == (2, members)


def test_a_spare_that_fell_silent_with_the_node_is_passed_over():
    world = training(spares=2)
    world.pod(0).cut_off = True
    world.settle(seconds=1)
    world.pod(2).cut_off, other = True, world.pod(3).name
    assert (world.settle(seconds=15).attempt, world.members()[0]) == (2, other)


def test_a_job_starts_without_its_spare_and_says_what_holds_that_up():
    world = World(spares=1)
    world.can_start = lambda pod: pod.index < 2
    world.settle()
    world.spare().mark(cause=Cause("Unschedulable", "no room"))
    status = world.settle()
    assert (status.phase, status.spares[0].message) == ("Running", "Unschedulable: no room")


def test_a_spare_that_cannot_be_set_up_does_not_fail_the_job():
    world = training()
    world.spare().set(ready=False, setup_problem="pip has failed")
    world.crash(world.pod(0))
    assert (world.settle().attempt, world.status.spares[0].message) == (2, "pip has failed")


def test_a_spare_stands_in_for_a_node_that_is_late_at_the_first_start():
    world = World(spares=1)
    world.can_start = lambda pod: pod.index != 0
    assert world.settle(seconds=5).phase == "Pending"
    assert (world.settle(seconds=6).phase, world.pod(0).index, world.spare().index) == ("Running", 2, 0)


def test_growing_uses_the_spare_and_shrinking_keeps_one_that_has_never_trained():
    world = training()
    world.edit(nodes=3)
    assert (world.settle().attempt, world.status.nodes) == (2, 3)
    world.can_start, spare = lambda pod: True, world.spare().name
    world.edit(nodes=1)
    assert (world.settle(seconds=3).nodes, world.spare().name, len(world.pods)) == (1, spare, 2)


def test_the_number_of_spares_changes_without_a_restart():
    world = training(spares=0)
    world.can_start = lambda pod: True
    for spares in (2, 0):
        world.edit(spares=spares)
        assert (world.settle(seconds=2).attempt, len(world.pods)) == (1, 2 + spares)
    assert world.status.spares is None


def test_a_suspended_or_finished_job_frees_its_spares():
    world = training()
    world.edit(suspend=True)
    assert (world.settle(seconds=2).phase, world.pods, world.status.spares) == ("Suspended", {}, None)
    world.can_start = lambda pod: True
    world.edit(suspend=False)
    assert world.settle(seconds=2).spares[0].ready
    world.finish()
    assert (world.settle().phase, world.status.spares) == ("Succeeded", None)
    assert [pod.node.ended for pod in world.pods.values()] == [True] * 3


def test_spares_count_in_a_queues_group_and_in_a_gang():
    world = training(nodes=3, spares=2, scheduling={"queue": "q"})
    annotations = gangs.pod_fields(world.job, world.status)["metadata"]["annotations"]
    assert annotations["kueue.x-k8s.io/pod-group-total-count"] == "5"
    world = World(nodes=3, minNodes=2, spares=2, scheduling={"gang": "volcano"})
    assert gangs.pod_group(world.job, {}, {"containers": [], "initContainers": []})["spec"] == {"minMember": 4}


@pytest.mark.parametrize("library", [True, False])
def test_a_spare_takes_over_only_once_the_drained_nodes_files_are_in_the_bucket(library):
    world = training(library=library, checkpoint={"uri": "s3://bucket/job"})
    drained, spare, usual_sync = world.pod(0), world.spare().name, world.sync

    def sync(pod):
        if pod is not drained:
            return usual_sync(pod)
        pod.heard, pod.heard_at = pod.state, world.now  # it stays for as long as it commits
        return world._follow(pod, world.directives.get(pod.name))

    world.sync = sync
    drained.mark(deleted=True)
    drained.set(leaving=True, committing=True, ready=False)
    assert (world.settle(seconds=3).attempt, drained.state.busy) == (1, False)
    drained.set(ready=True)
    assert (world.settle().attempt, world.members()[0]) == (2, spare)
