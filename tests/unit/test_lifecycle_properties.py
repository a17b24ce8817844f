"""Any order of events, with duplicates, lost writes and operator restarts among them."""

import random
from datetime import timedelta

import pytest

from support.world import World


def happen(world, chance):
    pod = chance.choice(list(world.pods.values())) if world.pods else None
    roll = chance.random()
    if roll < 0.30 or pod is None:
        world.reconcile(write_fails=chance.random() < 0.1)
    elif roll < 0.80:
        world.sync(pod)
    elif roll < 0.86:
        world.train()
    elif roll < 0.94:
        world.now += timedelta(seconds=chance.choice([0.1, 0.1, 1, 4]))
    else:
        fault(world, pod, chance)


def fault(world, pod, chance):
    match chance.randrange(13):
        case 0 | 1 if pod.works:
            world.crash(pod, collateral=chance.random() < 0.5)
        case 2:
            pod.mark(deleted=True)
        case 3:
            world.end(pod, chance.choice(["OOMKilled", "PodLost"]))
        case 4:
            pod.cut_off = not pod.cut_off
        case 5:
            world.restart_operator()
        case 6:
            world.edit(nodes=chance.randint(world.job.spec.min_nodes or 1, 4))
            world.edit(spares=chance.choice([world.job.spec.spares] * 3 + [1]))
        case 7:
            world.edit(suspend=chance.random() < 0.3)
        case 8:
            for each in world.pods.values():
                each.set(stalled=True) if each.works else None
        case 9 if pod.works:
            pod.set(outcome="succeeded")
        case 10:
            del world.pods[pod.name]
        case 11 | 12 if pod.works:  # true or not
            pod.set(**{chance.choice(["closed", "unanswered"]): tuple(chance.sample(range(4), 2))})


class Invariants:
    def __init__(self, world):
        self.world, self.last, self.members = world, world.status, {}

    def check(self):
        world, last, status = self.world, self.last, self.world.status
        assert status.attempt >= last.attempt
        assert last.restarts <= status.restarts <= min(last.restarts + 1, world.job.spec.failure_policy.max_restarts)
        assert status.restarts <= status.attempt
        assert not last.is_final or (status.phase, status.attempt) == (last.phase, last.attempt)
        if status.current_attempt:
            members = [member.pod for member in status.current_attempt.members]
            assert self.members.setdefault(status.attempt, members) == members
        assert len({record.index for record in status.pods}) == len(status.pods)
        # Only a pod that was given up for lost, and is being deleted, can still be at an old attempt.
        # Or one whose end is awaited, since it has closed its connections.
        awaited = status.recovery.unexplained and status.recovery.unexplained.pod
        live = [pod for pod in world.pods.values() if pod.works and not pod.node.deleted and pod.name != awaited]
        assert {pod.state.attempt for pod in live} <= {status.attempt}
        self.last = status


@pytest.mark.parametrize("seed", range(12))
def test_one_live_attempt_rising_numbers_final_phases_and_an_end_once_faults_stop(seed):
    most_attempts = 0
    for run in range(10):
        chance = random.Random(f"{seed} {run}")
        elastic = (
            {"minNodes": chance.randint(1, 2)}
            if chance.random() < 0.5
            else {"scheduling": {"queue": chance.choice(["", "q"])}}
        )
        elastic |= {"spares": chance.choice([0, 0, 1, 2])}
        policy = {"maxRestarts": chance.choice([1, 100])}
        world = World(library=chance.random() < 0.7, nodes=chance.randint(2, 3), failurePolicy=policy, **elastic)
        if chance.random() < 0.5:
            findings = [{}] * 12 + [{"problem": "wrong", "is_wrong": True}, {"product_seconds": 1.0}]
            findings += [{"link_problem": "has failed"}] * 2
            world.finds = lambda *_, chance=chance, findings=findings: chance.choice(findings)
        invariants = Invariants(world)
        for _ in range(600):
            happen(world, chance)
            invariants.check()

        world.edit(suspend=False)
        for record in world.status.pods:
            # The silence of a pod that was never heard means nothing, so that one is left to Kubernetes' eviction.
            if record.ready_since is None and record.name in world.pods and world.pods[record.name].cut_off:
                world.pods[record.name].mark(deleted=True)
        for _ in range(150):
            for pod in list(world.pods.values()):
                world.sync(pod)
            world.reconcile()
            world.finish()
            world.now += timedelta(seconds=1)
            invariants.check()
            if world.status.is_final:
                break
        assert world.status.is_final, world.status
        most_attempts = max(most_attempts, world.status.attempt)
    assert most_attempts > 3
