"""What the operator reads from Kueue's and Volcano's objects, and when it gives a queued pod up."""

from datetime import datetime, timedelta, timezone

import pytest

from ddpjob_operator.cluster import gangs, observe

NOW = datetime(2026, 3, 1, tzinfo=timezone.utc)


def ago(seconds):
    return (NOW - timedelta(seconds=seconds)).isoformat()


def holds(kind, status, **more):
    return {"type": kind, "status": status, **more}


RUNNING = {"startTime": ago(900), "conditions": [holds("Ready", "True"), holds("ContainersReady", "True")]}
ON_A_DEAD_NODE = {**RUNNING, "conditions": [holds("Ready", "False"), holds("ContainersReady", "True")]}
GATED = {**RUNNING, "conditions": [holds("Ready", "False", reason="Gates"), holds("ContainersReady", "True")]}


@pytest.mark.parametrize(
    ("status", "grace_left", "may_be_saving", "is_abandoned"),
    [
        (ON_A_DEAD_NODE, 60, False, True),
        (ON_A_DEAD_NODE, 60, True, False),
        (ON_A_DEAD_NODE, -16, True, True),
        (RUNNING, -14, False, False),
        (GATED, 60, False, False),
        ({"conditions": [holds("PodScheduled", "True", lastTransitionTime=ago(31))]}, 60, True, True),
        ({"conditions": [holds("PodScheduled", "True", lastTransitionTime=ago(2))]}, 60, False, False),
    ],
)
def test_a_deleted_pod_is_given_up_only_where_no_kubelet_will_end_it(status, grace_left, may_be_saving, is_abandoned):
    pod = {"metadata": {"deletionTimestamp": ago(-grace_left)}, "spec": {"nodeName": "a"}, "status": status}
    assert observe.is_leaving(pod) and observe.is_abandoned(pod, NOW, may_be_saving) is is_abandoned


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ({}, None),
        ({"conditions": [holds("QuotaReserved", "False", message="no quota")]}, "no quota"),
        ({"conditions": [holds("QuotaReserved", "True", message="reserved")]}, None),
        ({"admissionChecks": [{"name": "nodes", "state": "Pending"}]}, "the admission check nodes is Pending"),
        ({"conditions": [holds("Unschedulable", "True", message="2/2 tasks")]}, "2/2 tasks"),
    ],
)
def test_a_queues_own_words_say_why_a_job_waits(status, verdict):
    assert gangs.verdict_in({"status": status}) == verdict
