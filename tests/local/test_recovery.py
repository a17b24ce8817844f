"""A fault never changes the result."""

import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest

from support.local import TRAINEE, write_script
from support.trainee import FULL_STORMS, assert_same_bits
from support.waiting import wait_for

LONG = ("--epochs", "30")
PACED = (*LONG, "--pace", "0.05")


def faults(*each):
    return [word for fault in each for word in ("--fault", fault)]


def test_a_kill_at_any_point_of_the_loop_gives_the_same_bits(start, undisturbed):
    places = faults(
        "1,1,forward,0,kill",  # the first step
        "2,0,stepped,0,kill",
        "3,1,stepped,12,kill",  # an epoch's last step
        "4,0,before-scheduler,26,kill",
        "5,0,after-scheduler,39,kill",
        "6,1,after-scheduler,52,kill",
        "7,0,snapshot,55,kill",
        "8,0,end,0,kill",
    )
    arguments = ["--epochs", "5", "--loader-processes", "2", *places]
    run = start(script=TRAINEE, args=arguments, nodes=2, checkpoint={"everySteps": 1}, failurePolicy={"maxRestarts": 8})
    status = run.succeeds()
    assert (status["restarts"], status["podsNamed"]) == (8, 2)
    assert run.repeated_steps() <= 8
    assert_same_bits(run.weights(), undisturbed("--epochs", 5).weights())
    assert run.history() == undisturbed("--epochs", 5).history()


@pytest.mark.soak
def test_an_agent_killed_in_the_middle_of_a_commit_gives_the_same_bits(start, undisturbed):
    arguments = [*LONG, "--ballast", "64", *faults("1,0,commit,20,kill-agent")]
    run = start(script=TRAINEE, args=arguments, nodes=2, checkpoint={"everySteps": 100})
    status = run.succeeds()
    assert (status["lastFailure"]["reason"], status["restarts"], status["podsNamed"]) == ("PodLost", 0, 3)
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())
    assert list(run.output.glob("checkpoints/.tmp-*")) == []


def test_a_crash_resumes_from_memory_and_a_lost_node_from_the_other_nodes(start, undisturbed):
    run = start("--nodes", 2, TRAINEE, *PACED)
    wait_for(lambda: len(run.steps()) > 20, "steps")
    os.kill(run.worker(0), signal.SIGKILL)
    run.trains(after_attempt=1)
    assert re.search(r"resuming at step \d+ from the snapshot of rank", run.printed)
    resumed_at = len(run.steps())
    wait_for(lambda: len(run.steps()) > resumed_at + 5, "steps")
    os.kill(run.agent(0), signal.SIGKILL)
    for folder in run.output.glob("checkpoints/step-*"):  # as with an emptyDir
        folder.rename(folder.with_name(f"lost-{folder.name}"))
    run.trains(after_attempt=2)
    assert "from the snapshot of rank 1" in run.printed
    run.hurry()
    assert run.succeeds()["restarts"] == 1
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())
    assert [row["step"] for row in run.history()] == list(range(1, 391))


def test_a_node_that_is_told_to_go_repeats_no_step_and_an_elastic_job_carries_on(start):
    run = start(script=TRAINEE, args=PACED, nodes=2, minNodes=1)
    run.trains(workers=2)
    os.kill(run.agent(0), signal.SIGTERM)
    small = run.trains(after_attempt=1, workers=1)
    run.trains(after_attempt=small.attempt, workers=2)
    run.hurry()
    status = run.succeeds()
    assert (status["restarts"], status["lastFailure"]["reason"]) == (0, "PodLost")
    assert [each.step for each in run.steps()] == list(range(1, 391))


def test_ctrl_c_saves_and_the_same_command_carries_on(start, undisturbed):
    run = start("--workers-per-node", 2, TRAINEE, *PACED, "--loader-processes", 1)
    run.trains()
    run.process.send_signal(signal.SIGINT)
    assert run.ends(128 + signal.SIGINT)["lastCheckpoint"]["step"] == run.steps()[-1].step
    assert "Traceback" not in run.printed
    run.hurry()
    start("--workers-per-node", 2, TRAINEE, *LONG).succeeds()
    assert run.repeated_steps() == 0
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())


def test_a_rank_0_that_is_slow_after_the_inner_loop_is_not_overtaken_by_another_nodes_snapshot(start, tmp_path):
    script = """
        import os, time, torch, ddpjob
        run = ddpjob.init()
        model, loader = run.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(2, 1)))
        for epoch in run.epochs(2):
            for x in loader:
                run.backward(model(x).mean())
            if run.is_main:
                if os.environ["DDPJOB_ATTEMPT"] == "1":
                    time.sleep(0.5)
                    os._exit(1)
                print("evaluated epoch", epoch)
    """
    run = start("--nodes", 2, write_script(tmp_path, script))
    run.succeeds()
    assert re.findall(r"evaluated epoch (\d)", run.printed) == ["0", "1"]


@pytest.mark.parametrize(("nodes", "workers"), [(2, 1), (1, 2)])
@pytest.mark.soak("2-1")
def test_a_hang_names_the_stuck_rank_and_keeps_every_stack(start, undisturbed, nodes, workers):
    arguments = [
        *LONG,
        *faults("1,1,forward,20,stuck", "2,0,snapshot,100,freeze" if nodes == 1 else "2,0,stepped,200,freeze"),
    ]
    run = start(
        script=TRAINEE, args=arguments, nodes=nodes, workersPerNode=workers, failurePolicy={"hangTimeoutSeconds": 2}
    )
    first = wait_for(lambda: run.status.get("lastFailure"), run.describe)
    status = run.succeeds()
    assert (first["reason"], first["rank"]) == ("Hung", 1)
    assert "in stuck_in_c" in first["message"]
    assert (status["lastFailure"]["reason"], status["lastFailure"]["rank"], status["restarts"]) == ("Hung", 0, 2)
    assert "rank 0 was stopped by a signal" in status["lastFailure"]["message"]
    stacks = list(run.output.glob("stacks/attempt-[12]/rank-[01].txt"))
    assert len(stacks) == 4
    assert all("trainee.py" in file.read_text() for file in stacks)
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())


def test_a_slow_first_step_a_long_evaluation_and_busy_are_not_hangs(start, tmp_path):
    script = """
        import time, torch, ddpjob
        from torch.utils.data import DataLoader
        run = ddpjob.init()
        model, loader = run.prepare(torch.nn.Linear(1, 1), DataLoader(torch.ones(4, 1)))
        evaluation = run.prepare(DataLoader(range(20)), train=False)
        for epoch in run.epochs(1):
            for x in loader:
                time.sleep(3 if run.step == 0 else 0)
                run.backward(model(x).mean())
            for _ in evaluation:
                time.sleep(0.3 * run.rank)
            run.gather(0)
            if run.is_main:
                with run.busy(60):
                    time.sleep(3)
    """
    run = start(script=write_script(tmp_path, script), nodes=2, failurePolicy={"hangTimeoutSeconds": 2})
    assert run.succeeds()["attempt"] == 1


def test_the_library_recovers_under_a_command_too(start, undisturbed):
    command = [sys.executable, TRAINEE, *LONG, *faults("1,1,stepped,100,raise")]
    run = start(command=command, nodes=2, workersPerNode=2)
    assert run.succeeds()["lastFailure"]["summary"] == "rank 1: ValueError: bad batch on rank 1"
    assert "from the snapshot" in run.printed
    assert_same_bits(run.weights(), undisturbed(*LONG).weights())


def test_a_frozen_worker_is_a_hang_while_the_other_node_is_busy(start, tmp_path):
    script = """
        import os, signal, torch, ddpjob

        run = ddpjob.init()
        model = torch.nn.Linear(1, 1)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in run.epochs(4):
            with run.busy(3600):
                if (run.step, run.rank, os.environ["DDPJOB_ATTEMPT"]) == (2, 0, "1"):
                    os.kill(os.getpid(), signal.SIGSTOP)
                run.backward(model(torch.ones(1, 1)).sum())
            optimizer.step()
            optimizer.zero_grad()
    """
    run = start(script=write_script(tmp_path, script), nodes=2, failurePolicy={"hangTimeoutSeconds": 2})
    failure = run.succeeds()["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("Hung", 0)


def footprint(pid):
    """Resident KiB, open files and threads."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]), len(list(Path(f"/proc/{pid}/fd").iterdir())), int(status["Threads"])


@pytest.mark.timeout(600)
@pytest.mark.storm
def test_a_storm_of_faults_gives_the_same_bits_and_the_agent_does_not_grow(start, undisturbed):
    each_kind = ["kill", "terminate", "interrupt", "freeze", "kill agent", "evict", "kill warm"]
    counts = (28, 7, 7, 3, 2, 2, 1) if FULL_STORMS else (8, 2, 2, 1, 1, 1, 1)
    kinds = [kind for kind, count in zip(each_kind, counts, strict=True) for _ in range(count)]
    chance = random.Random(4)
    chance.shuffle(kinds)
    size = ("--epochs", "150") if FULL_STORMS else LONG
    policy = {"maxRestarts": 50, "hangTimeoutSeconds": 2}
    nodes = {"nodes": 2, "spares": 1, "preflight": FULL_STORMS}
    run = start(
        script=TRAINEE, args=[*size, "--pace", "0.02"], failurePolicy=policy, checkpoint={"everySteps": 7}, **nodes
    )
    attempt, footprints = 0, []
    for kind in kinds:
        attempt = run.trains(after_attempt=attempt).attempt
        footprints.append(footprint(run.agent(0)))
        rank = chance.randrange(2)
        # Node 0's agent lives through it all, so that its growth would show.
        pid, number = {
            "kill": (run.worker(rank), signal.SIGKILL),
            "terminate": (run.worker(rank), signal.SIGTERM),
            "interrupt": (run.worker(rank), signal.SIGINT),
            "freeze": (run.worker(rank), signal.SIGSTOP),
            "kill warm": (run.warm_process(rank), signal.SIGKILL),
            "kill agent": (run.agent(1), signal.SIGKILL),
            "evict": (run.agent(1), signal.SIGTERM),
        }[kind]
        os.kill(pid, number)
    run.trains(after_attempt=attempt)
    run.hurry()
    status = run.succeeds()
    assert (status["attempt"], status["restarts"]) == (len(kinds) + 1, len(kinds) - counts[4] - counts[5])
    assert run.status["podsNamed"] == 3 + counts[4] + counts[5]
    assert run.history() == undisturbed(*size).history()
    assert_same_bits(run.weights(), undisturbed(*size).weights())
    (early_memory, *early), (late_memory, *late) = (
        map(min, zip(*part, strict=True)) for part in (footprints[3:9], footprints[-6:])
    )
    assert late == early
    assert late_memory < early_memory + 2048
