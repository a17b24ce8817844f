import os
import platform
import subprocess
import sys

import pytest

# In a new process, since the allocator's settings outlive a test.
STEPS = """
import ctypes, resource, sys, torch, ddpjob

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
libc.prctl(41, 1, 0, 0, 0)  # no huge pages, which would hide the faults
ddpjob.init(output_dir=sys.argv[1]).prepare(torch.nn.Linear(2, 1))
for mib in (128, 128, 512, 512):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [ctypes.memset(libc.malloc(2**23), 1, 2**23) for _ in range(mib // 8)]
    for block in blocks:
        libc.free(block)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    print("fresh", faults * resource.getpagesize() / (mib * 2**20))
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def fresh_shares(folder, **variables):
    """The share of each step's memory that came anew from the kernel."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    printed = subprocess.check_output([sys.executable, "-c", STEPS, folder], env=environment, text=True)
    return [float(line.split()[1]) for line in printed.splitlines() if line.startswith("fresh")]


def test_a_step_reuses_what_the_last_one_freed_but_not_without_bound(tmp_path):
    assert fresh_shares(tmp_path)[1::2] == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize(
    "setting", [{"MALLOC_TRIM_THRESHOLD_": "131072"}, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072"}]
)
def test_the_users_own_setting_stands(tmp_path, setting):
    assert fresh_shares(tmp_path, **setting)[1] > 0.9
