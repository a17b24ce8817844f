"""The scripts in scripts/protected, and what each gives without `protect` under plain torchrun."""

import os
import socket
import subprocess

import torch

from support.local import DDPJOB
from support.trainee import SCRIPTS

HARNESS = SCRIPTS / "harness.py"
PROTECTED = SCRIPTS / "protected"


def without_protect(script):
    lines = [line for line in script.read_text().splitlines() if "ddpjob" not in line]
    return "\n".join(lines).replace("guard(", "(")


def torchrun(folder, *arguments, workers=2, **environment):
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={workers}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [DDPJOB.with_name("torchrun"), *options, *arguments]
    subprocess.run(command, cwd=folder, env={**os.environ, "RESULTS": ".", **environment}, check=True)


def under_torchrun(folder, script, *arguments, workers=2, harness=(), **environment):
    folder.mkdir(exist_ok=True)
    (folder / "plain.py").write_text(without_protect(script))
    torchrun(folder, *([HARNESS, *harness] if harness else []), "plain.py", *arguments, workers=workers, **environment)
    return results_in(folder, workers)


def results_in(folder, workers=2):
    """Every rank's weights and buffers."""
    by_rank = [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(workers)]
    return {(rank, key): tensor for rank, state in enumerate(by_rank) for key, tensor in state.items()}
