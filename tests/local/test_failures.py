"""Scripts that misbehave end in a clear status, and leave nothing behind."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from ddpjob_operator.client.in_folder import FolderClient
from support.local import TRAINEE, write_script
from support.waiting import wait_for

NO_RESTARTS = {"maxRestarts": 0}
JOIN = (
    "import os, sys, time, torch, torch.distributed as dist; dist.init_process_group('gloo'); rank = dist.get_rank()\n"
)


@pytest.mark.parametrize(("nodes", "workers"), [(2, 1), (1, 3)])
def test_a_raise_on_rank_1_is_one_restart_each_time_and_is_the_failure(start, nodes, workers):
    faults = ["--fault", "*,1,forward,5,raise"]
    run = start(script=TRAINEE, args=faults, nodes=nodes, workersPerNode=workers, failurePolicy={"maxRestarts": 2})
    status = run.fails()
    assert (status["reason"], status["attempt"], status["restarts"]) == ("RestartLimitExceeded", 3, 2)
    failure = status["lastFailure"]
    assert (failure["reason"], failure["rank"], failure["exitCode"]) == ("WorkerCrashed", 1, 1)
    assert failure["message"].startswith(f'Traceback (most recent call last):\n  File "{TRAINEE}"')
    assert status["message"] == "rank 1: ValueError: bad batch on rank 1 (maxRestarts is 2)"
    assert status["lastCheckpoint"]["step"] >= 1


def test_the_cause_is_found_even_if_its_peers_crash_first(start, tmp_path):
    script = """
try:
    dist.barrier()
    assert rank == 0, "the real cause"
    dist.barrier()
finally:
    dist.destroy_process_group()
    time.sleep(0.7 * rank)
"""
    status = start(script=write_script(tmp_path, JOIN + script), nodes=2, failurePolicy=NO_RESTARTS).fails()
    assert status["message"].startswith("rank 1: AssertionError: the real cause")


def test_three_crashes_without_a_new_step_fail_the_job(start):
    status = start(TRAINEE, "--fault", "*,0,forward,0,raise").fails()
    assert (status["reason"], status["attempt"], status["lastFailure"]["attempt"]) == ("CrashLoop", 3, 1)


def test_a_fatal_exit_code_fails_the_job_at_once_and_atexit_still_runs(start, tmp_path):
    script = "import atexit, sys, time; atexit.register(lambda: (time.sleep(0.5), print('goodbye'))); sys.exit(42)"
    run = start(script=write_script(tmp_path, script), failurePolicy={"fatalExitCodes": [42]})
    status = run.fails()
    assert (status["reason"], status["attempt"], status["lastFailure"]["exitCode"]) == ("FatalExitCode", 1, 42)
    assert "goodbye" in run.printed


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        ("import no_such_package", 1, "ModuleNotFoundError: No module named 'no_such_package'"),
        ("def broken(:", 1, "SyntaxError"),
        ("import ctypes; ctypes.string_at(0)", 139, "was killed by SIGSEGV"),
        (
            JOIN + "dist.barrier()\nif rank == 1: os._exit(0)\ndist.barrier()",
            0,
            "rank 1 exited with code 0 while rank 0",
        ),
    ],
    ids=["import", "syntax", "segfault", "early exit"],
)
def test_a_failure_is_explained(start, tmp_path, script, code, message):
    size = {"nodes" if code == 0 else "workersPerNode": 2}  # only an early exit's blame crosses nodes
    status = start(script=write_script(tmp_path, script), failurePolicy=NO_RESTARTS, **size).fails()
    assert status["lastFailure"]["exitCode"] == code
    assert message in status["message"]


def test_a_flood_of_output_arrives_whole_and_does_not_hide_the_failure(start, tmp_path):
    script = """
for line in range(100_000):
    print(rank, "x" * 100)
sys.stderr.write("y" * 5_000_000)
dist.barrier()
assert rank == 0, "z" * 1_000_000
"""
    run = start(script=write_script(tmp_path, JOIN + script), workersPerNode=2, failurePolicy=NO_RESTARTS)
    status = run.fails()
    assert (run.printed.count("x" * 100), status["lastFailure"]["rank"]) == (200_000, 1)
    assert len(status["lastFailure"]["message"]) <= 4000
    assert "AssertionError: zzz" in status["message"]


STUBBORN = """
    import os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run("setsid sleep 1000 & (sleep 0.01 &)", shell=True)
    print("started", os.getppid())
    time.sleep(1000)
"""


def test_a_script_that_ignores_sigterm_is_killed_after_the_timeout_with_all_its_children(start, tmp_path):
    run = start(script=write_script(tmp_path, STUBBORN), checkpoint={"saveTimeoutSeconds": 1})
    wait_for(lambda: "started" in run.printed, "the script")
    warm = int(run.printed.split("started ")[1].split()[0])
    # The orphan that has ended was reaped. Left are torchrun, the worker and the one that sleeps.
    wait_for(
        lambda: len(Path(f"/proc/{warm}/task/{warm}/children").read_text().split()) == 3, "the orphan to be reaped"
    )
    run.process.terminate()
    assert run.ends(128 + signal.SIGTERM)["phase"] == "Suspended"


def test_a_plain_script_can_save_on_sigterm(start, tmp_path):
    script = """
        import pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), pathlib.Path("saved").touch(), sys.exit(0)))
        print("started")
        time.sleep(1000)
    """
    run = start("--nodes", 2, write_script(tmp_path, script))
    wait_for(lambda: run.printed.count("started") == 2, "the script")
    run.process.terminate()
    assert run.ends(128 + signal.SIGTERM)["phase"] == "Suspended"
    assert (tmp_path / "saved").exists()


def test_nothing_outlives_a_killed_agent(start, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    run = start(write_script(tmp_path, STUBBORN), env={"TMPDIR": str(scratch)})
    wait_for(lambda: "started" in run.printed, "the script")
    before = run.processes()
    assert "sleep" in before.values()
    run.process.send_signal(signal.SIGSTOP)  # or it would start the next agent
    os.kill(next(pid for pid, name in before.items() if name == "ddpjob-agent"), signal.SIGKILL)
    wait_for(lambda: run.processes().keys() == {run.process.pid}, lambda: f"the end of {run.processes()}")
    assert list(scratch.glob("ddpjob-*")) == list(scratch.glob("ddpjob-run-*")), "only the live run's own sockets"


def test_when_ddpjob_run_is_killed_the_agents_save_and_leave(start):
    run = start("--nodes", 2, TRAINEE, "--pace", 0.05, "--epochs", 1000)
    run.trains()
    sockets = FolderClient(run.output).sockets_of("out")
    run.process.kill()
    wait_for(lambda: not run.processes(), lambda: f"the end of {run.processes()}")
    assert not sockets.exists()
    assert (run.output / f"checkpoints/step-{run.steps()[-1].step}-a1").exists()


def test_a_volume_that_refuses_the_agents_commits_shows_in_the_status(start):
    run = start(script=TRAINEE, args=["--pace", "0.05", "--epochs", "20"], checkpoint={"everySteps": 2})
    wait_for(lambda: "lastCheckpoint" in run.status, "a checkpoint")
    # Even root cannot write under a plain file.
    while not (folder := run.output / "checkpoints").is_file():  # a commit may make the folder again in between
        folder.rename(tempfile.mkdtemp(dir=run.output))
        folder.touch()
    wait_for(lambda: "CheckpointFailed" in [each["reason"] for each in run.status["conditions"]], run.describe)
    run.hurry()
    run.succeeds()
    assert "warning: the checkpoint of step 260 could not be written" in run.printed.splitlines()[-1]
