"""Each test runs on the CPU with gloo too, so that its body is known to work. Only the device differs."""

import os

import pytest
import torch

from support.workers import on_workers

# Unlike `is_available`, this leaves CUDA usable in a fork.
GPUS = torch.cuda.device_count()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not GPUS:
        pytest.skip("this machine has no GPU")
    return request.param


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
    own = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return ["--nodes", "2", "--gpus-per-node", "1"], {"CUDA_VISIBLE_DEVICES": f"{own},{own}"}
