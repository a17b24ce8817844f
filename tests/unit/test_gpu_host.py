import os
import subprocess
import sys

import pytest

from ddpjob.linux import gpu_host


@pytest.mark.parametrize(
    ("driver", "cuda", "needs"),
    [("570.86.15", "13.0", "580"), ("580.65", "13.1", None), ("470.57", "12.8", "525"), ("535.1", "12.8", None)],
)
def test_a_driver_that_is_too_old_for_torchs_cuda_is_named(driver, cuda, needs):
    problem = gpu_host.why_driver_is_too_old(driver, cuda)
    assert problem is None if needs is None else f"needs {needs} or later" in problem


def test_the_transports_are_read_from_the_links_in_nccls_log():
    log = """
        NCCL INFO Using network IB
        NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
        NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/IB/0/GDRDMA
        NCCL INFO Channel 01/0 : 3[1] -> 0[0] [receive] via NET/AWS Libfabric/1
        NCCL INFO Channel 01/0 : 0[0] -> 1[1] via P2P/CUMEM
    """
    assert gpu_host.transports_in(log) == ["NET/AWS Libfabric", "NET/IB", "P2P"]


def test_a_low_limit_on_locked_memory_is_named():
    program = (
        "import os, resource; from ddpjob.linux import gpu_host; "
        "resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536)); "
        f"os.setuid({os.getuid() or 65532}); print(gpu_host.why_memlock_is_low())"  # root may lock any amount
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("64 KiB may be locked")
