import os
import shutil
import uuid

import pytest

from support.cluster import WORKERS, attempt_command, command, kubectl


def skip_unless(available, reason):
    if not available:
        (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def cluster():
    """`make cluster`, and `make cluster-down` afterwards unless the cluster was there before."""
    has_engine = shutil.which("docker") and attempt_command("docker", "info").returncode == 0
    skip_unless(has_engine, "the cluster tests need Docker, and no Docker engine answers")
    missing = [tool for tool in ("kind", "kubectl", "helm") if not shutil.which(tool)]
    skip_unless(not missing, f"the cluster tests need {', '.join(missing)} on PATH")
    existed = "ddpjob" in command("kind", "get", "clusters").split()
    try:
        if not (existed and os.environ.get("DDPJOB_CLUSTER_IS_CURRENT")):
            command("make", "cluster")
        yield
    finally:
        if not existed:
            command("make", "cluster-down")


@pytest.fixture(autouse=True)
def delete_own_jobs(cluster):
    before = set(kubectl("get", "ddpjobs", "-o", "name").split())
    yield
    if made := set(kubectl("get", "ddpjobs", "-o", "name").split()) - before:
        kubectl("delete", *made)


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
    image, base = "ddpjob-test-torch:1", os.environ.get("DDPJOB_TRAINER_BASE", "python:3.11-slim")
    dockerfile = f"FROM {base}\nRUN python -c 'import torch' || pip install --no-cache-dir torch==2.13.0\n"
    command(
        "docker",
        "build",
        "--network",
        os.environ.get("DDPJOB_BUILD_NETWORK", "default"),
        "-t",
        image,
        "-",
        given=dockerfile,
    )
    command("kind", "load", "docker-image", "--name", "ddpjob", "--nodes", ",".join(WORKERS), image)
    return image
