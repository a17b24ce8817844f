"""`accelerate launch` starts the job's workers as one group, or the job fails at its start."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ddpjob.agent.spawn import accelerate_launch
from support.local import write_script

COUNTS = """
    import torch, accelerate
    accelerator = accelerate.Accelerator()
    total = accelerator.reduce(torch.ones(1), "sum").item()
    print(f"rank {accelerator.process_index} counts {total:.0f}\\n", end="")
    accelerator.end_training()
"""
# What the real launcher would start, for the cases that need a GPU or would each cost a job.
PREPARES = """
    import json, os, sys
    from accelerate.commands import launch
    def show(args):
        command, variables = launch.prepare_simple_launcher_cmd_env(args)
        found = [variables.get(name) for name in ("ACCELERATE_USE_CPU", "LOCAL_RANK", "MASTER_ADDR")]
        print(json.dumps(["torch.distributed.run" in command, *found]))
    launch.simple_launcher = show
    launch._run_torchrun = lambda args: print(json.dumps([args.master_port, args.standalone]))
    for options in sys.argv[1:]:
        launch.launch_command(launch.launch_command_parser().parse_args([*options.split(), "train.py"]))
"""
ACCELERATE = f"{sys.prefix}/bin/accelerate"


@pytest.mark.parametrize(
    "spec",
    [
        {"command": ["sh", "-c", f"{ACCELERATE} launch train.py; exit $?"], "nodes": 2},
        {"command": [sys.executable, "-m", "accelerate.commands.launch", "train.py"], "workersPerNode": 2},
    ],
    ids=["in a shell on two nodes", "two workers on one node"],
)
def test_a_bare_launch_is_one_group(start, tmp_path, spec):
    write_script(tmp_path, COUNTS)
    run = start(**spec)
    run.succeeds()
    assert sorted(re.findall(r"rank (\d) counts (\d)", run.printed)) == [("0", "2"), ("1", "2")]


def test_workers_that_would_each_launch_a_group_fail_at_the_start(start, tmp_path):
    arguments = ["--multi_gpu", "--num_processes", "2", write_script(tmp_path, COUNTS)]
    run = start(module="accelerate.commands.launch", args=arguments, workersPerNode=2)
    status = run.fails()
    assert (status["reason"], status["attempt"]) == ("FatalError", 1)
    assert "separate copy. Give train.py as the job's script" in status["message"]
    assert "Traceback" not in run.printed and 'File "' not in run.printed and "counts" not in run.printed


def test_on_nodes_with_gpus_the_launcher_joins_the_job_unless_told_to_run_alone(tmp_path, monkeypatch):
    write_script(tmp_path, "print('[\"the hidden sitecustomize\"]')", "own/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    config = SimpleNamespace(framework="pytorch", entry="command", workers_per_node=1)
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.2", "PET_MASTER_PORT": "4321", "HF_HOME": str(tmp_path)}
    variables |= accelerate_launch.environment(config, ["sh", "train.sh"], nodes=2)
    options = ["", "--num_processes 8", "--num_processes 1", "--multi_gpu --num_processes 2"]
    command = [sys.executable, tmp_path / write_script(tmp_path, PREPARES), *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert list(map(json.loads, done.stdout.splitlines())) == [
        ["the hidden sitecustomize"],
        [False, "False", "0", "127.0.0.2"],
        [False, "False", "0", "127.0.0.2"],
        [False, "False", None, "127.0.0.2"],
        ["4321", False],
    ], done.stderr
    assert "has --num_processes 8, but the job has 2 workers" in done.stderr
    assert "has --num_processes 1, so it runs by itself" in done.stderr
