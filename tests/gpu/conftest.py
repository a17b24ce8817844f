"""A test with the `device` fixture runs on the CPU with gloo too, so that its body is known to work."""

import os

import pytest
import torch

from support.workers import on_workers

# Unlike `is_available`, this leaves CUDA usable in a fork.
GPUS = torch.cuda.device_count()


@pytest.fixture
def gpu():
    """For what has no counterpart on the CPU."""
    if not GPUS:
        pytest.skip("this machine has no GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture
def import_before_forking(monkeypatch):
    """A framework asks for the GPUs as it is imported, which must leave CUDA usable in the workers."""

    def run(*modules):
        with monkeypatch.context() as patch:
            patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
            for module in modules:
                pytest.importorskip(module)

    return run


@pytest.fixture
def on_two_ranks():
    """Two ranks share a lone GPU by passing for two hosts, which NCCL then joins by sockets."""

    def run(device, train, **environment):
        def placed():
            if device == "cuda" and GPUS == 1:
                os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=os.environ["RANK"])
            return train()

        return on_workers(2, placed, DDPJOB_GPUS_PER_NODE=int(device == "cuda"), NCCL_SOCKET_IFNAME="lo", **environment)

    return run


@pytest.fixture
def two_ranks(device):
    """The same for a command: its options, and its environment."""
    if device == "cpu":
        return ["--gpus-per-node", "0", "--workers-per-node", "2"], {}
    if GPUS > 1:
        return ["--gpus-per-node", "2"], {}
    return ["--nodes", "2", "--gpus-per-node", "1"], _one_gpu_twice()


@pytest.fixture
def start_two_nodes(start):
    """A job from a manifest, with one rank on each node."""

    def run(device, env=None, **spec):
        shared = _one_gpu_twice() if device == "cuda" and GPUS == 1 else {}
        return start(nodes=2, gpusPerNode=int(device == "cuda"), env=shared | (env or {}), **spec)

    return run


def _one_gpu_twice():
    own = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return {"CUDA_VISIBLE_DEVICES": f"{own},{own}"}
