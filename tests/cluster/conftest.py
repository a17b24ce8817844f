import os
import shutil
import uuid

import pytest

from support.cluster import WORKERS, attempt_command, client, command, kubectl

TORCH_IMAGE = "ddpjob-test-torch:1"


def skip_unless(available, reason):
    if not available:
        (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def cluster():
    """`make cluster`, and `make cluster-down` afterwards unless the cluster was there before."""
    has_engine = shutil.which("docker") and attempt_command("docker", "info").returncode == 0
    skip_unless(has_engine, "the cluster tests need Docker, and no Docker engine answers")
    missing = [tool for tool in ("kind", "kubectl", "helm", "promtool") if not shutil.which(tool)]
    skip_unless(not missing, f"the cluster tests need {', '.join(missing)} on PATH")
    existed = "ddpjob" in command("kind", "get", "clusters").split()
    try:
        if not (existed and os.environ.get("DDPJOB_CLUSTER_IS_CURRENT")):
            build_torch_image()
            command("make", "cluster", f"DDPJOB_MORE_IMAGES={TORCH_IMAGE}")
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


def build_torch_image():
    base, network = os.environ.get("DDPJOB_TRAINER_BASE", "python:3.11-slim"), os.environ.get("DDPJOB_BUILD_NETWORK")
    dockerfile = f"FROM {base}\nRUN pip show -q torch || pip install --no-cache-dir torch==2.13.0\n"
    command("docker", "build", "--network", network or "default", "-t", TORCH_IMAGE, "-", given=dockerfile)


@pytest.fixture(scope="session")
def torch_image(cluster):
    """A user's own image: Python and torch, and nothing of ours."""
    if os.environ.get("DDPJOB_CLUSTER_IS_CURRENT"):
        build_torch_image()
        command("kind", "load", "docker-image", "--name", "ddpjob", "--nodes", ",".join(WORKERS), TORCH_IMAGE)
    return TORCH_IMAGE
