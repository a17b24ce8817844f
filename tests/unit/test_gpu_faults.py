import pytest

from ddpjob.agent.setup import network
from ddpjob.agent.watch import blame
from support.world import World

FRAMES = "".join(f"frame #{number}: <unknown function> + 0x1234 (0x7f00 in {'/lib' * 30}.so)\n" for number in range(60))
WATCHDOG = "[rank1]:[E ProcessGroupNCCL.cpp] Process group watchdog thread terminated with exception: "


@pytest.mark.parametrize(
    ("code", "text", "reason", "is_collateral"),
    [
        (1, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "CUDAOutOfMemory", False),
        (1, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", "CUDAOutOfMemory", False),
        (1, "NCCL error in: x.cpp\nncclUnhandledCudaError\nCuda failure 2 'out of memory'", "CUDAOutOfMemory", False),
        (-6, f"{WATCHDOG}CUDA error: uncorrectable ECC error encountered\n{FRAMES}", "ECCError", False),
        (1, "DistBackendError: NCCL error in: x.cpp, unhandled system error\nncclSystemError", "NCCLError", False),
        (-6, f"{WATCHDOG}NCCL error: remote process exited or there was a network error\n{FRAMES}", "NCCLError", True),
        (-9, "the script has caught a CUDA out of memory, and goes on", "WorkerCrashed", False),
        (1, "NCCL version 2.27\nValueError: bad batch", "WorkerCrashed", False),
    ],
)
def test_a_gpu_fault_has_its_own_reason(code, text, reason, is_collateral):
    failure = blame.failure_of(1, code, text, time=0)
    assert (failure.reason, failure.collateral) == (reason, is_collateral)
    assert "frame #" not in failure.message


def test_after_an_ecc_error_the_pod_moves_to_another_node_and_after_others_it_stays():
    world = World()
    names = [record.name for record in world.settle().pods]
    for reason in ("CUDAOutOfMemory", "ECCError"):
        assert [record.name for record in world.status.pods] == names
        world.train()
        world.crash(world.pod(1), reason)
        status = world.settle(3)
    assert [record.name in names for record in status.pods] == [True, False]
    assert (status.phase, status.restarts, status.recovery.node_faults["machine-1"] >= 2) == ("Running", 2, True)


def test_nccl_and_gloo_get_the_interface_of_the_pods_address_unless_the_user_has_chosen(tmp_path):
    assert network.interface_variables("127.0.0.1", {}) == {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo"}
    assert network.interface_variables("192.0.2.1", {}) == {}
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0")
    assert network.interface_variables("127.0.0.1", {"HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "eth1"}) == {}
