"""`breakpoint()` in a worker, on the terminal of `ddpjob run` and through `ddpjob debug`."""

import contextlib
import os
import subprocess
import time

import pytest

from ddpjob_operator import Error
from ddpjob_operator.client.in_folder import FolderClient
from support.local import DDPJOB, write_script
from support.terminal import Terminal
from support.trainee import SCRIPTS
from support.waiting import wait_for


def on_a_terminal(folder, *arguments):
    return contextlib.closing(Terminal([DDPJOB, "run", "--metrics-port=0", "--output-dir=out", *arguments], folder))


def test_a_rank_waits_for_a_visitor_past_the_hang_timeout_and_trains_on(start, tmp_path):
    def debug(typed):
        done = subprocess.run([DDPJOB, "debug", run.output], input=typed, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    policy = {"hangTimeoutSeconds": 2, "restartOnStall": True}
    run = start(script=SCRIPTS / "inspected.py", nodes=2, failurePolicy=policy)
    run.trains()
    (run.output / "break-1").touch()
    status = wait_for(lambda: (status := run.status)["reason"] == "AtBreakpoint" and status, run.describe)
    stopped_at = time.monotonic()
    assert status["message"].startswith(f"rank 1 waits at {SCRIPTS}/inspected.py:")
    assert status["message"].endswith("ddpjob debug test") and [each["rank"] for each in status["breakpoints"]] == [1]

    printed = debug("p 'ü' * rank, x.shape\nx = x + 1\nnext\n")
    assert "(Pdb rank 1) ('ü', torch.Size([2, 4]))" in printed and "-> loss.backward()" in printed
    assert "rank 1 still waits" in printed
    client = FolderClient(run.output)
    with client.debug("out") as debugger:
        assert "->\t    loss.backward()" in debugger.greeting
        with pytest.raises(Error, match="someone else is in the debugger of rank 1"):
            client.debug("out", 1)
        assert client.stacks("out")[0].title == "rank 1: waiting at a breakpoint"
    # Three times the timeout, and past the rule for stalls.
    wait_for(lambda: run.status["attempt"] > 1 or time.monotonic() > stopped_at + 7, "time to pass")
    assert (run.status["attempt"], run.status["reason"]) == (1, "AtBreakpoint")

    step = run.steps()[-1].step
    # This child outlives the debugger, and has its connections.
    debug("os.fork() or (time.sleep(1000), os._exit(0))\ncontinue\n")
    wait_for(lambda: run.steps()[-1].step > step and run.status["reason"] == "Training", run.describe)
    assert "breakpoints" not in run.status
    # The hang rule watches again.
    (run.output / "stuck-0").touch()
    wait_for(lambda: run.status.get("lastFailure", {}).get("reason") == "Hung", run.describe)


def test_ddpjob_run_opens_each_ranks_breakpoint_on_its_terminal_and_quit_ends_the_job(tmp_path):
    script = """
        import os, pdb
        rank = int(os.environ["RANK"])
        pdb.set_trace() if rank else breakpoint()
        print("past the stop")
    """
    with on_a_terminal(tmp_path, "--workers-per-node=2", write_script(tmp_path, script)) as terminal:
        for _ in range(2):
            terminal.shows("(Pdb rank ")
            terminal.type("p 40 + rank\n")
            terminal.shows("(Pdb rank ")
            terminal.type("c\n")
        assert terminal.ends() == 0
        assert {"40", "41"} <= set(terminal.shown.split()) and "past the stop" in terminal.shown
    with on_a_terminal(tmp_path, write_script(tmp_path, "breakpoint()\nprint(1)")) as terminal:
        terminal.shows("(Pdb rank 0) ")
        terminal.type("quit\n")
        assert terminal.ends() == 1
        assert "the debugger was quit" in terminal.shown and "attempt 2" not in terminal.shown


def test_debug_opens_the_first_exception_and_does_not_restart(tmp_path):
    script = """
        import os, time
        def divide(by): return 1 / by
        divide(0) if os.environ["RANK"] == "1" else time.sleep(1000)
    """
    with on_a_terminal(tmp_path, "--debug", "--workers-per-node=2", write_script(tmp_path, script)) as terminal:
        terminal.shows("(Pdb rank 1) ")
        terminal.type("p ('by', by)\n")
        terminal.shows("('by', 0)")
        terminal.type("c\n")
        assert terminal.ends() == 1
        assert "rank 1: ZeroDivisionError" in terminal.shown and "attempt 2" not in terminal.shown


def test_a_commands_program_stops_too_and_ctrl_c_ends_its_job(tmp_path):
    spec = "{command: [python3, -c, 'x = 6; breakpoint(); x'], checkpoint: {saveTimeoutSeconds: 1}}"
    manifest = f"apiVersion: ddpjob.dev/v1\nkind: DDPJob\nmetadata: {{name: own}}\nspec: {spec}"
    environment = {**os.environ, "PATH": f"{DDPJOB.parent}:{os.environ['PATH']}"}
    command = [DDPJOB, "run", "--metrics-port=0", write_script(tmp_path, manifest, "job.yaml")]
    with contextlib.closing(Terminal(command, tmp_path, environment)) as terminal:
        terminal.shows("(Pdb rank 0) ")
        terminal.type("p x * 7\n")
        terminal.shows("42")
        terminal.type("\x03")
        assert terminal.ends() == 130
