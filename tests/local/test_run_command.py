import os
import re
import socket
import subprocess
import sys
import urllib.request

import pytest
import torch

from support.local import DDPJOB, ROOT, TRAINEE, write_script
from support.plain import AWKWARD_ARGUMENTS, PLAIN_DDP, assert_trained_together
from support.waiting import wait_for


def test_the_example_manifest_learns_the_true_weights(start):
    run = start(ROOT / "examples/linear-regression.yaml")
    status = run.succeeds()
    weights = run.weights()
    torch.testing.assert_close(weights["weight"], torch.tensor([[2.0, -3.5]]), atol=0.01, rtol=0)
    assert weights["bias"].item() == pytest.approx(3.7, abs=0.01)
    assert float(re.search(r"prediction for x=\(1, 2\): (\S+)", run.printed)[1]) == pytest.approx(-1.3, abs=0.02)
    assert (status["progress"]["step"], status["progress"]["epoch"]) == (500, 10)
    assert status["lastCheckpoint"] == {"step": 500, "path": str(run.output / "checkpoints/step-500-a1")}


def test_a_given_output_folder_resumes_and_says_so(start):
    start(TRAINEE, "--epochs", 1).succeeds()
    run = start(TRAINEE, "--epochs", 2)
    run.succeeds()
    assert "resuming at step 13" in run.printed
    assert [each.step for each in run.steps()] == list(range(1, 27))


def test_a_plain_torchrun_script_runs_as_it_is_with_its_arguments_as_typed(start):
    run = start("--nodes", 2, "--workers-per-node", 2, PLAIN_DDP, *AWKWARD_ARGUMENTS)
    run.succeeds()
    assert all(result["args"] == AWKWARD_ARGUMENTS for result in assert_trained_together(run.printed, 4))


@pytest.mark.parametrize(("launcher", "workers"), [("python", 2), ("torchrun", 4)])
@pytest.mark.soak("torchrun-4")
def test_a_command_joins_the_other_nodes(start, launcher, workers):
    run = start(command=[f"{sys.prefix}/bin/{launcher}", PLAIN_DDP], nodes=2, workersPerNode=2)
    run.succeeds()
    assert_trained_together(run.printed, workers)


def test_output_is_passed_through_as_it_comes(start, tmp_path):
    script = """
        import os, time
        print("no end of line", end="")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    run = start(write_script(tmp_path, script))
    wait_for(lambda: "no end of line" in run.printed, "the output")
    (tmp_path / "go").touch()
    run.succeeds()


def test_every_node_serves_metrics(start):
    run = start("--nodes", 2, TRAINEE, "--pace", 0.05, "--epochs", 1000)
    run.trains()
    for rank, url in enumerate(re.findall(r"http://\S+/metrics", run.printed)):
        text = wait_for(lambda url=url: re.search(r"(?s).*name=\"loss\".*", scrape(url)), "the loss")[0]
        assert f'ddpjob_worker_up{{ddpjob="trainee",rank="{rank}"}} 1.0' in text
        assert float(re.search(r'^ddpjob_step\{ddpjob="trainee"\} (.+)', text, re.M)[1]) >= 2
        assert float(re.search(r'^ddpjob_samples_total\{ddpjob="trainee"\} (.+)', text, re.M)[1]) >= 8
    assert rank == 1


def scrape(url):
    with urllib.request.urlopen(url, timeout=10) as response:
        return response.read().decode()


def refusal(folder, *arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [DDPJOB, "run", *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2, done.stderr
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "the script 'missing.py' is not a file"),
        (["missing.yaml"], "cannot read missing.yaml: No such file"),
        ([], "nothing to run"),
        (["--output-dir", "/proc/nowhere", TRAINEE], "cannot write to the output folder /proc/nowhere"),
        (["--output-dir", TRAINEE, TRAINEE], "cannot write to the output folder"),
        (["--gpus-per-node", 3, TRAINEE], "the job needs 3 GPU(s), and this machine has 0"),
        (["--nodes", 0, TRAINEE], "spec.nodes in body should be greater than or equal to 1"),
        (["--metrics-host", "192.0.2.1", TRAINEE], "is not an address of this machine"),
        (["job.yaml", "--nodes", 2], "Options go before it"),
    ],
)
def test_bad_input_is_named_in_one_line_and_nothing_is_made(tmp_path, arguments, message):
    assert message in refusal(tmp_path, *arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_metrics_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is not free" in refusal(tmp_path, "--metrics-port", port, TRAINEE)


def test_two_runs_cannot_share_an_output_folder(start, tmp_path):
    run = start(TRAINEE, "--pace", 1)
    wait_for(lambda: run.status, "the first run")
    assert "another `ddpjob run` is using" in refusal(tmp_path, "--output-dir", run.output, TRAINEE)


def test_a_missing_module_fails_at_once_and_without_a_traceback(start):
    run = start("-m", "no.such.module")
    status = run.fails()
    assert status["attempt"] == 1
    assert "no.such.module" in status["message"]
    assert "Traceback" not in run.printed
