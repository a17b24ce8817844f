"""Spares and node checks with real agents. The storm in test_recovery.py has a spare too."""

import os
import signal

import pytest

from support.local import ROOT, TRAINEE, write_script
from support.protected import HARNESS, PROTECTED, results_in, under_torchrun
from support.trainee import assert_same_bits
from support.waiting import wait_for

LONG = ("--epochs", "30")
PACED = (*LONG, "--pace", "0.1")


def test_a_spare_takes_over_from_a_frozen_node_0_with_the_snapshot_of_node_1(start, undisturbed):
    run = start("--nodes", 2, "--spares", 1, "--no-preflight", TRAINEE, *PACED)
    wait_for(lambda: len(run.steps()) > 20, run.describe)
    spare = run.ready_spare()
    for pid in (run.agent(0), run.worker(0)):
        os.kill(pid, signal.SIGSTOP)
    run.trains(after_attempt=1)
    assert run.status["currentAttempt"]["members"][0]["pod"] == spare
    assert "from the snapshot of rank 1" in run.printed
    run.hurry()
    status = run.succeeds()
    assert (status["attempt"], status["restarts"], status["lastFailure"]["reason"]) == (2, 0, "NodeLost")
    assert "no answer to another node" in status["lastFailure"]["message"]
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())


@pytest.mark.soak
def test_a_frozen_agent_whose_workers_train_on_is_not_given_up_early(start):
    run = start("--nodes", 2, TRAINEE, *PACED)
    step, agent = run.trains().step, run.agent(1)
    os.kill(agent, signal.SIGSTOP)
    wait_for(lambda: run.steps()[-1].step > step + 80, run.describe)
    os.kill(agent, signal.SIGCONT)
    run.hurry()
    assert run.succeeds()["attempt"] == 1


@pytest.mark.soak
def test_a_spare_of_a_job_with_a_bucket_gets_the_files_that_were_written_while_it_waited(start, s3, undisturbed):
    run = start("--nodes", 2, "--spares", 1, TRAINEE, *PACED, uri=s3.new_uri())
    spare = run.ready_spare()
    wait_for(lambda: len(run.steps()) > 20, run.describe)
    os.kill(run.agent(0), signal.SIGTERM)
    first, run.output = run.steps(), run.output.with_name("node-2")
    run.trains(after_attempt=1)
    assert run.status["currentAttempt"]["members"][0]["pod"] == spare
    assert run.steps()[: len(first)] == first
    assert run.repeated_steps() == 0


@pytest.mark.soak
def test_a_spare_of_a_sharded_job_gets_the_lost_nodes_shards_from_their_copy(start, tmp_path_factory):
    script = PROTECTED / "sharded.py"
    run = start(script=HARNESS, args=["--pace", "0.1", script, "fsdp"], nodes=2, spares=1)
    spare = run.ready_spare()
    wait_for(lambda: len(run.steps()) > 10, run.describe)
    os.kill(run.agent(0), signal.SIGKILL)
    run.trains(after_attempt=1)
    assert run.status["currentAttempt"]["members"][0]["pod"] == spare
    assert "with another node's copy of rank" in run.printed
    run.hurry()
    assert run.succeeds()["protection"] == "Exact"
    expected = under_torchrun(tmp_path_factory.mktemp("plain"), script, "fsdp", workers=2)
    assert_same_bits(results_in(run.output, 2), expected)


@pytest.mark.soak
def test_the_node_that_sums_wrongly_is_told_from_its_partners(start, tmp_path):
    fault = {"TEST_NODE_FAULT": "sum", "TEST_FAULTY_NODE": str(tmp_path / "bad")}
    environment = {"PYTHONPATH": str(ROOT / "tests/support/faulty_node"), **fault}
    script = write_script(tmp_path, "import os; print('agent', open(f'/proc/{os.getppid()}/stat').read().split()[3])")
    run = start("--nodes", 3, "--preflight", script, env=environment)
    (failed,) = run.succeeds()["failedChecks"]
    assert "gives a wrong sum" in failed["message"]
    agents = [line.split()[1] for line in run.printed.splitlines() if line.startswith("agent ")]
    assert len(agents) == 3 and str((tmp_path / "bad").readlink()) not in agents
