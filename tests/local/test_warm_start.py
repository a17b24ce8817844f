"""A script cannot tell a warm start from a cold torchrun."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from support.local import DDPJOB, write_script
from support.trainee import SCRIPTS

# These differ between two runs of torchrun as well.
PER_RUN = {"MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID", "_", "PYTEST_CURRENT_TEST", "PATH"}


def seen_by_ranks(folder):
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(("entry", "warm_starts"), [("script", (True, False)), ("module", (True,))])
@pytest.mark.soak("module-warm_starts1")
def test_a_script_sees_what_it_sees_under_torchrun(start, tmp_path, monkeypatch, entry, warm_starts):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (tmp_path / "project").mkdir()
    shutil.copy(SCRIPTS / "probe.py", tmp_path / "project")
    target = {"script": "project/probe.py", "module": "project.probe"}[entry]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *["-m"] * (entry == "module")]
    subprocess.run(
        [DDPJOB.with_name("torchrun"), *options, target, "seen"], cwd=tmp_path, env=dict(os.environ), check=True
    )
    cold = seen_by_ranks(tmp_path)
    for warm in warm_starts:
        start(**{entry: target}, args=["seen"], workersPerNode=2, warmStart=warm).succeeds()
        assert_alike(cold, seen_by_ranks(tmp_path), tmp_path / "out")


def assert_alike(cold, ours, output):
    for theirs, mine in zip(cold, ours, strict=True):
        assert (mine["same"], mine["thread"]) == (theirs["same"], "finished")
        expected = {name: value for name, value in theirs["environment"].items() if name not in PER_RUN}
        assert {name: mine["environment"].get(name) for name in expected} == expected
    assert all(first != second for first, second in zip(ours[0]["drawn"], ours[1]["drawn"], strict=True))
    added = ours[0]["environment"]
    assert (added["DDPJOB_ATTEMPT"], added["DDPJOB_NODE_IPS"], added["ACCELERATE_USE_CPU"]) == (
        "1",
        "127.0.0.1",
        "true",
    )
    assert os.path.samefile(added["DDPJOB_OUTPUT_DIR"], output)  # noqa: PTH121


def test_without_a_warm_start_torch_is_not_imported_before_the_script(start, tmp_path):
    start(script=write_script(tmp_path, "import sys; sys.exit('torch' in sys.modules)"), warmStart=False).succeeds()


def test_a_file_in_the_working_directory_cannot_shadow_the_agents_imports(start, tmp_path):
    for name in ("json.py", "torch.py", "prometheus_client.py"):
        write_script(tmp_path, "raise SystemExit('shadowed')", name)
    start(write_script(tmp_path, "import torch; torch.ones(1)", "src/train.py")).succeeds()
