"""These tests need the cluster that `make test-schedulers` prepares."""

import pytest

from support.cluster import attempt_command, client, kubectl
from support.waiting import wait_for


@pytest.fixture
def create():
    """Creates objects that go after the test, once its jobs and their pods have gone."""
    created = []

    def create(version, kind, name, **fields):
        body = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}

        def apply():
            return attempt_command("kubectl", "apply", "-f", "-", given=body)

        # A scheduler's webhook answers a moment after its pod is ready.
        wait_for(lambda: apply().returncode == 0, lambda: apply().stderr, interval=1)
        created.append(body)

    yield create
    for job in client().list():
        client().delete(job.name)
    wait_for(lambda: not kubectl("get", "pods", "-o", "name"), lambda: kubectl("get", "pods"), 150, interval=1)
    for body in reversed(created):
        kubectl("delete", "--timeout=60s", "-f", "-", given=body)
