"""A script that knows nothing of ddpjob is watched, and nothing else about it changes."""

import json
import re
import urllib.request

import pytest

from support.local import write_script
from support.protected import PROTECTED, results_in, under_torchrun, without_protect
from support.trainee import SCRIPTS, assert_same_bits
from support.waiting import wait_for

UNTOUCHED = SCRIPTS / "untouched.py"


def pace_of(run):
    return wait_for(lambda: run.status.get("progress", {}).get("stepsPerSecond"), run.describe)


def stall_condition(run):
    return next((each["status"] for each in run.status["conditions"] if each["type"] == "Stalled"), None)


def test_an_untouched_script_shows_its_pace_a_stall_and_a_straggler_and_is_left_running(start):
    run = start(script=UNTOUCHED, nodes=2, failurePolicy={"hangTimeoutSeconds": 2})
    assert 1 < pace_of(run) <= 20
    assert run.status["protection"] == "Watched"
    assert "ddpjob.protect" in run.status["protectionReason"]

    (run.output / "stall").touch()
    wait_for(lambda: re.search(r"Stalled: no progress for 2 s: rank 1 is stuck.* runs on", run.printed), run.describe)
    wait_for(lambda: stall_condition(run) == "True", run.describe)
    stacks = [(run.output / f"stacks/attempt-1/rank-{rank}.txt").read_text() for rank in (0, 1)]
    assert ["read_from_a_dead_disk" in stack for stack in stacks] == [False, True]
    scraped = urllib.request.urlopen(re.search(r"http://\S+", run.printed)[0], timeout=30).read().decode()
    values = {name: float(value) for name, value in re.findall(r"^(ddpjob_\w+)\S* (.+)", scraped, re.MULTILINE)}
    assert values["ddpjob_step"] == run.status["progress"]["step"] > 0
    assert values["ddpjob_step_duration_seconds"] >= 0.05

    (run.output / "slow").touch()
    (run.output / "stall").unlink()
    wait_for(lambda: stall_condition(run) == "False", run.describe)
    assert [each["rank"] for each in wait_for(lambda: run.status["stragglers"], run.describe)] == [1]
    run.hurry()
    status = run.succeeds()
    assert (status["attempt"], status["restarts"]) == (1, 0)
    assert status["progress"]["step"] > values["ddpjob_step"]


@pytest.mark.soak
def test_a_stalled_script_is_restarted_if_the_job_asks_for_that(start):
    policy = {"hangTimeoutSeconds": 2, "restartOnStall": True}
    run = start(script=UNTOUCHED, workersPerNode=2, warmStart=False, failurePolicy=policy)
    pace_of(run)
    (run.output / "stall").touch()
    wait_for(lambda: run.status["attempt"] == 2, run.describe)
    run.hurry()
    status = run.succeeds()
    assert (status["restarts"], status["lastFailure"]["reason"], status["lastFailure"]["rank"]) == (1, "Hung", 1)
    assert "read_from_a_dead_disk" in status["lastFailure"]["message"]
    assert "not exact: after a fault the script starts from the top" in run.printed


def test_a_watched_script_ends_in_the_bits_of_plain_torchrun_and_two_optimizers_make_one_step(start, tmp_path):
    script = write_script(tmp_path, without_protect(PROTECTED / "gan.py"))
    run = start("--workers-per-node", 2, script, env={"RESULTS": "out"})
    assert run.succeeds()["progress"]["step"] == 120
    assert_same_bits(results_in(run.output), under_torchrun(tmp_path / "plain", PROTECTED / "gan.py"))


@pytest.mark.parametrize(("protect", "protection"), [("auto", "Watched"), ("off", "None")])
def test_an_unseeded_script_that_does_not_resume_draws_anew_in_each_attempt(start, tmp_path, protect, protection):
    script = """
        import json, os, random, numpy, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        with open("draws", "a") as file:
            file.write(json.dumps([torch.rand(1, dtype=float).item(), numpy.random.rand(), random.random()]) + "\\n")
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        dist.barrier()
        if dist.get_rank() == 0 and os.environ["DDPJOB_ATTEMPT"] != "3":
            raise SystemExit(1)
        dist.barrier()
        dist.destroy_process_group()
    """
    status = start("--workers-per-node", 2, "--protect", protect, write_script(tmp_path, script)).succeeds()
    assert (status["protection"], "progress" in status) == (protection, protect == "auto")
    draws = map(json.loads, (tmp_path / "draws").read_text().splitlines())
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [6, 6, 6]


def test_a_script_that_resumes_by_itself_counts_on_from_its_optimizers_state(start, tmp_path):
    script = """
        import torch
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        optimizer = torch.optim.Adam([weight])
        stored = {"step": torch.tensor(700.0), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: stored}})
        for _ in range(5):
            optimizer.step()
    """
    assert start(write_script(tmp_path, script)).succeeds()["progress"]["step"] == 705


def test_a_request_for_its_stack_does_not_kill_a_worker_whose_interpreter_is_ending(start, tmp_path):
    script = """
        import ctypes, signal, torch
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        libc = ctypes.CDLL(None)
        # C's exit handlers run after Python has removed its own handler for the signal.
        getattr(libc, "__cxa_atexit")(getattr(libc, "raise"), signal.SIGRTMIN + 7, None)
    """
    assert start(write_script(tmp_path, script)).succeeds()["restarts"] == 0


def test_a_step_that_is_compiled_into_one_graph_still_runs(start, tmp_path):
    script = """
        import torch

        class Descent(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                weight.sub_(weight.grad)

        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        torch.compile(Descent([weight], {}).step, backend="eager", fullgraph=True)()
        assert weight.item() == -1
    """
    start(write_script(tmp_path, script)).succeeds()
