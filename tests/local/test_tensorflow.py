"""TensorFlow jobs, run by a Python that has no torch."""

import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import venv

import pytest

from ddpjob.agent.watch import blame
from support.local import ROOT, write_script
from support.waiting import wait_for

EXAMPLE = ROOT / "examples/tensorflow"
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}/trainer:{ROOT}/operator",
    "PYTHONDONTWRITEBYTECODE": "",  # pip has compiled nothing, so what is imported gets compiled, once
    "NO_GCE_CHECK": "true",
}


@pytest.fixture(scope="module")
def python():
    """Its environment is over 1 GB, so it is kept for as long as it holds what is wanted."""
    folder = ROOT / ".venv/environments/tensorflow"
    # `ddpjob run` has no use for the Kubernetes client, which is slow to install.
    ours = [each for each in importlib.metadata.requires("ddpjob") if not re.search("kopf|kubernetes|extra ==", each)]
    wanted = "\n".join([*ours, (EXAMPLE / "requirements.txt").read_text()])
    python, installed = folder / "bin/python", folder / "installed.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        venv.create(folder, clear=True, symlinks=True)
        (folder / "wanted.txt").write_text(wanted)
        install = ["install", "--quiet", "--no-compile", "-r", folder / "wanted.txt"]
        subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
        (folder / "wanted.txt").rename(installed)
    assert not list(folder.glob("lib/*/site-packages/torch"))
    return python


@pytest.mark.soak
def test_the_example_learns_through_a_kill_and_the_killed_rank_is_named(start, tmp_path, python):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run = start("job.yaml", python=python, env=ENVIRONMENT)
    wait_for(lambda: "epoch 1:" in run.printed, run.describe, seconds=200)
    os.kill(next(pid for pid, name in run.processes().items() if name == "ddpjob-rank1"), signal.SIGKILL)
    status = run.succeeds()
    assert (status["restarts"], status["lastFailure"]["summary"]) == (1, "rank 1 was killed by SIGKILL")
    assert "resuming after epoch" in run.printed
    assert run.printed.count("epoch 1:") == 1
    learnt = dict(re.findall(r"rank (\d) of 2 has learnt that 1 and 5 give (.*)", run.printed))
    assert learnt["0"] == learnt["1"]
    assert json.loads(learnt["0"]) == pytest.approx([2, 10], abs=1e-3)


def test_a_survivor_is_not_blamed_even_if_it_speaks_first():
    as_printed = (
        "UnavailableError: Collective ops is aborted by: Stream removed (recvmsg:Connection reset by peer)\n"
        "Additional GRPC error information from remote target /job:worker/replica:0/task:1 while calling "
        "/tensorflow.WorkerService/RecvBuf:"
    )
    failures = [blame.failure_of(0, 1, as_printed, time=1), blame.failure_of(1, -signal.SIGKILL, "", time=2)]
    assert blame.first_of(failures).rank == 1


@pytest.mark.parametrize("entry", ["module", "command"])
def test_each_attempt_has_a_tf_config_with_a_fresh_port_for_every_worker(start, tmp_path, python, entry):
    script = """
        import json, os, pathlib, socket, sys, time
        config, attempt = json.loads(os.environ["TF_CONFIG"]), os.environ["DDPJOB_ATTEMPT"]
        host, port = config["cluster"]["worker"][config["task"]["index"]].split(":")
        server = socket.create_server((host, int(port)))
        pathlib.Path(f"seen-{attempt}-{os.environ['RANK']}").write_text(json.dumps(config))
        if attempt == "1" and config["task"]["index"] == 0:
            time.sleep(1000)
        while not pathlib.Path(f"seen-{attempt}-0").exists():
            time.sleep(0.01)
        sys.exit(attempt == "1")
    """
    program = {"module": "train", "command": [python, write_script(tmp_path, script)]}[entry]
    run = start(**{entry: program}, framework="tensorflow", nodes=2, python=python, env=ENVIRONMENT)
    assert run.succeeds()["lastFailure"]["rank"] == 1
    workers = set()
    for attempt in (1, 2):
        first, second = (json.loads((tmp_path / f"seen-{attempt}-{rank}").read_text()) for rank in (0, 1))
        assert first["cluster"] == second["cluster"]
        assert [first["task"], second["task"]] == [{"type": "worker", "index": rank} for rank in (0, 1)]
        workers.update(first["cluster"]["worker"])
    assert len(workers) == 4
