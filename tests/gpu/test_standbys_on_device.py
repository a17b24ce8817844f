"""No process that has started CUDA may fork a worker."""

import os

import pytest

from support.local import write_script

SCRIPT = """
    import os
    import harmless, suspect
    import torch
    assert torch.ones(2, device="cuda").sum().item() == 2
    print("imported by the worker:", harmless.importer == os.getpid(), suspect.importer == os.getpid())
    if os.environ["DDPJOB_ATTEMPT"] == "1":
        os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(
    ("body", "starts_cuda"),
    [
        ("assert torch.cuda.is_available() and torch.cuda.device_count()", False),
        ("kept = torch.ones(1, device='cuda')", True),
        ("torch.cuda.get_device_capability()", True),
        ("ctypes.CDLL('libcuda.so.1').cuInit(0)", True),
    ],
)
def test_an_import_that_starts_cuda_is_left_to_each_worker(start, tmp_path, gpu, body, starts_cuda):
    head = "import ctypes, os, torch\nimporter = os.getpid()\n"
    write_script(tmp_path, head, "site-packages/harmless.py")
    write_script(tmp_path, head + body, "site-packages/suspect.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site-packages"), os.getenv("PYTHONPATH")]))
    run = start(script=write_script(tmp_path, SCRIPT), gpusPerNode=1, env={"PYTHONPATH": path})
    assert run.succeeds()["restarts"] == 1
    assert run.printed.count(f"imported by the worker: False {starts_cuda}") == 2
    assert ("since that one starts CUDA" in run.printed) == starts_cuda
