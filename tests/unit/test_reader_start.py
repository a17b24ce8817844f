"""Which of the kubelet's complaints end the wait for the pod that reads a job's output."""

from types import SimpleNamespace

import pytest

from ddpjob_operator import Error
from ddpjob_operator.client import reader

JOB = SimpleNamespace(name="job", spec=SimpleNamespace(checkpoint=SimpleNamespace(output_uri=None)))


def wait_through(message):
    """The pod waits with `message`, and runs at the next look. Returns the statuses that were not looked at."""
    waiting = {"state": {"waiting": {"reason": "CreateContainerConfigError", "message": message}}}
    statuses = [{"phase": "Pending", "containerStatuses": [waiting]}, {"phase": "Running"}]
    reader._wait_until_running(SimpleNamespace(request=lambda *_: {"status": statuses.pop(0)}), "pod", JOB)
    return statuses


@pytest.mark.parametrize(
    "message", ["failed to sync secret cache: timed out waiting for the condition", "context deadline exceeded"]
)
def test_a_timeout_of_a_busy_node_is_waited_out(message):
    assert wait_through(message) == []


def test_a_missing_secret_ends_the_wait_at_once():
    with pytest.raises(Error, match='secret "keys" not found'):
        wait_through('secret "keys" not found')
