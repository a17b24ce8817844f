import os
import shutil
import uuid

import pytest

from support.cluster import attempt_command, client, command, kubectl


def skip_unless(available, reason):
    if not available:
        (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def cluster():
    """`make test-cluster`, and `make cluster-down` afterwards unless the cluster was there before."""
    has_engine = shutil.which("docker") and attempt_command("docker", "info").returncode == 0
    skip_unless(has_engine, "the cluster tests need Docker, and no Docker engine answers")
    missing = [tool for tool in ("kind", "kubectl", "helm", "promtool") if not shutil.which(tool)]
    skip_unless(not missing, f"the cluster tests need {', '.join(missing)} on PATH")
    existed = "ddpjob" in command("kind", "get", "clusters").split()
    try:
        if not (existed and os.environ.get("DDPJOB_CLUSTER_IS_CURRENT")):
            command("make", "test-cluster")
        yield
    finally:
        if not existed:
            command("make", "cluster-down")


@pytest.fixture(autouse=True)
def delete_own_jobs(cluster):
    before = {job.name for job in client().list()}
    yield
    for name in {job.name for job in client().list()} - before:
        client().delete(name)


@pytest.fixture
def namespace():
    name = f"test-{uuid.uuid4().hex[:6]}"
    kubectl("create", "namespace", name)
    kubectl("-n", name, "wait", "--for=create", "serviceaccount/default", "--timeout=60s")
    yield name
    kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture(scope="session")
def torch_image(cluster):
    """A user's own image: Python and torch, and nothing of ours."""
    return "ddpjob-test-torch:1"
