"""`ddpjob stacks`, `profile`, `save` and `exec` on local jobs, and what a console shows of a fault."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from ddpjob.agent.watch import stacks
from ddpjob_operator import Error, LocalClient
from support.local import DDPJOB, write_script
from support.trainee import SCRIPTS, assert_same_bits
from support.waiting import wait_for

INSPECTED = SCRIPTS / "inspected.py"


def ddpjob(folder, *words, code=0):
    done = subprocess.run([DDPJOB, *map(str, words)], cwd=folder, capture_output=True, text=True, timeout=100)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
    return done.stdout if code == 0 else done.stderr


@pytest.fixture(scope="module")
def plain_weights(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("plain")).joinpath("hurry").touch()
    command = [DDPJOB.with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", INSPECTED]
    subprocess.run([*command, "--watched"], cwd=folder, check=True)
    return torch.load(folder / "model.pt")


@pytest.mark.parametrize("way", [["--nodes", 2, INSPECTED], ["--workers-per-node", 2, INSPECTED, "--watched"]])
def test_stacks_name_a_frozen_rank_and_a_profile_a_slow_loader_and_the_bits_stay(start, tmp_path, plain_weights, way):
    run, is_watched = start(*way), "--watched" in way
    run.trains()

    os.kill(pid := run.worker(1), signal.SIGSTOP)
    frozen, waiting = wait_for(
        lambda: "waiting" in (text := ddpjob(tmp_path, "stacks", "out")) and text, "a wait"
    ).split("\n\n")[:2]
    assert frozen == "rank 1: stopped by a signal   <-- stands out"
    assert re.match(r'rank 0: waiting for a peer\n  File ".*inspected.py", line \d+ in <module>\n', waiting)
    (run.output / "stuck-1").touch()
    os.kill(pid, signal.SIGCONT)
    stuck = wait_for(lambda: "in dawdle" in (text := ddpjob(tmp_path, "stacks", "out")) and text, "rank 1 to stick")
    assert re.match(r"rank 1: running   <-- stands out\n.*<module>\n.*in dawdle\n\nrank 0: waiting", stuck)
    assert "has not made 3 step(s) within 1 s" in ddpjob(tmp_path, "profile", "out", "--steps=3", "--timeout=1", code=1)
    (run.output / "stuck-1").rename(run.output / "slow-data-1")
    # The steps of the profile that was given up come first.
    step = run.steps()[-1].step
    wait_for(lambda: run.steps()[-1].step > step + 5, "some steps")

    printed = ddpjob(tmp_path, "profile", "out", "--steps", 3, "-o", "traces")
    assert re.match(r"Steps \d+ to \d+: the data loader is slow on rank 1,", printed)
    shares = {
        rank: (int(data), int(peers)) for rank, data, peers in re.findall(r"(?m)^(\d) .* ms +(\d+)% +(\d+)%", printed)
    }
    assert shares["0"][0] < 20 < 50 < shares["0"][1] and shares["1"][1] < 30 < 50 < shares["1"][0], printed
    assert len(re.findall(r"(?m)^[\d.]+ ms +[\d.]+ +\S", printed)) == 10
    events = json.loads(gzip.decompress((tmp_path / "traces/rank-1.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "aten::addmm" for event in events) == 2 * 3
    (run.output / "slow-data-1").rename(run.output / "slow-work-0")
    assert re.search(
        r"the others wait up to \d+% of a step for rank 0\.", ddpjob(tmp_path, "profile", "out", "--steps=2")
    )

    if is_watched:
        assert "does not hold the state of out" in ddpjob(tmp_path, "save", "out", code=1)
    else:
        before = run.steps()[-1].step
        step, path = re.fullmatch(r"step (\d+) is saved in (.*)\n", ddpjob(tmp_path, "save", "out")).groups()
        assert int(step) >= before and json.loads((run.output / path / "manifest.json").read_text())["step"] == int(
            step
        )
    run.hurry()
    assert run.succeeds()["attempt"] == 1
    assert_same_bits(run.weights(), plain_weights)
    assert "since it is Succeeded" in ddpjob(tmp_path, "stacks", run.output, code=1)


def test_a_script_that_has_made_no_step_shows_its_stacks_and_runs_commands_beside_a_rank(start, tmp_path):
    script = """
        import os, pathlib, time
        def download(): time.sleep(1000)
        def wait(): time.sleep(1000)
        pathlib.Path(f"up-{os.environ['RANK']}").write_text(str(os.getpid()))
        download() if os.environ["RANK"] == "1" else wait()
    """
    name = f"early-{os.getpid()}"
    run = start("--workers-per-node", 4, write_script(tmp_path, script, f"{name}.py"), env={"MINE": "a b"})
    wait_for(lambda: len([*tmp_path.glob("up-*")]) == 4, run.describe)
    printed = ddpjob("/", "stacks", name)
    assert re.fullmatch(
        r"rank 1: running   <-- stands out\n.*\n.* in download\n\nranks 0, 2, 3: running\n.*\n.* in wait\n\n", printed
    )
    assert "has made no step that ddpjob can see" in ddpjob(tmp_path, "profile", name, code=1)
    assert "has no rank 4. Its ranks are 0 to 3" in ddpjob(tmp_path, "exec", name, "--rank=4", code=1)
    assert "no rank of out is at a breakpoint" in ddpjob(tmp_path, "debug", name, code=1)
    assert "neither a job's name nor a run's output folder" in ddpjob(tmp_path, "stacks", "./nowhere", code=1)

    says = 'echo "$PWD|$MINE|$DDPJOB_EXEC_PID|$RANK$DDPJOB_OUTPUT_DIR|$1" >&2; exit 3'
    printed = ddpjob("/", "exec", name, "--rank", 2, "--", "sh", "-c", says, "sh", "$(x) 'y'", code=3)
    assert printed == f"{tmp_path}|a b|{(tmp_path / 'up-2').read_text()}||$(x) 'y'\n"
    assert "cannot run 'nonsense'" in ddpjob("/", "exec", name, "nonsense", code=127)
    assert (run.status["phase"], run.status["attempt"]) == ("Running", 1)


def test_the_client_looks_inside_and_saves_a_sharded_job(tmp_path, monkeypatch):
    script = """
        import time, torch, ddpjob
        run = ddpjob.init(strategy="fsdp")
        model = torch.nn.Linear(4, 4)
        loader = torch.utils.data.DataLoader(torch.ones(80, 4))
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
        for x in run.steps(loader, 10**6):
            run.backward(model(x).square().mean())
            optimizer.step()
            time.sleep(0.02)
    """
    monkeypatch.chdir(tmp_path)
    with LocalClient() as client:
        name = client.submit(write_script(tmp_path, script), workers_per_node=2).name
        step = wait_for(lambda: (progress := client.get(name).status.progress) and progress.step, "a step")
        assert client.save(name).step >= step
        assert [each.state for each in client.checkpoints(name)] == ["complete"]
        assert sorted(rank for group in client.stacks(name) for rank in group.ranks) == [0, 1]
        profile = client.profile(name, 2, ranks=[1])
        assert (profile.steps, [(each.rank, each.trace.exists()) for each in profile.ranks]) == (2, [(1, True)])
        assert client.exec(name, ["pwd"]).stdout.decode() == f"{tmp_path}\n"
        with pytest.raises(Error, match="1 to 100 steps"):
            client.profile(name, 101)
        assert client.get(name).status.attempt == 1


def test_the_peers_broken_connections_are_one_line_under_the_first_cause(start, tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            time.sleep(1.5)
            raise ValueError("the first cause")
        dist.broadcast(torch.ones(1), src=1)
    """
    run = start("--nodes", 3, "--max-restarts", 0, write_script(tmp_path, script))
    assert run.fails()["lastFailure"]["cutOff"] == "ranks 0, 2"
    assert run.printed.count("Traceback") == 1
    assert re.search(
        r"rank 1: ValueError: the first cause.*\nddpjob:   ranks 0, 2 then lost the connection", run.printed
    )
    assert "dist.broadcast" in next(run.output.glob("logs/*/attempt-1/rank-2.*")).read_text()


def test_a_broken_connection_that_is_the_first_cause_keeps_its_traceback(start, tmp_path):
    run = start("--max-restarts", 0, write_script(tmp_path, "raise RuntimeError('Connection closed by peer')"))
    run.fails()
    assert run.printed.count('train.py", line 1, in <module>') == 1


def test_a_busy_worker_gets_no_signal_and_one_that_holds_the_gil_still_shows_its_stack():
    """faulthandler crashes a process that is running Python now and then. Here its signal would always do that."""
    program = """if True:
        import ctypes, faulthandler, os, signal, sys
        from ddpjob.wire import own_stack
        own_stack.offer(os.getpid())
        def busy():
            faulthandler.unregister(own_stack.SIGNAL)
            signal.signal(own_stack.SIGNAL, signal.SIG_DFL)
            while True: sorted(range(9), key=lambda each: -each)
        def stuck():
            while True: ctypes.PyDLL(None).pause()
        globals()[sys.argv[1]]()
    """
    workers = [subprocess.Popen([sys.executable, "-c", program, place]) for place in ("busy", "stuck")]
    try:
        pids = {rank: worker.pid for rank, worker in enumerate(workers)}

        def places():
            return [(*each.frames, "", "")[1].rpartition(" in ")[2] for each in stacks.look_at(pids)]

        wait_for(lambda: places() == ["busy", "stuck"], places, seconds=30)
        assert places() == ["busy", "stuck"]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def test_a_profile_gives_way_to_the_scripts_own_profiler(tmp_path, monkeypatch):
    script = """
        import os, time, torch
        from torch import profiler
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def check(own):
            assert sum(event.name == "aten::addmm" for event in own.events()) <= 1
        with profiler.profile(schedule=profiler.schedule(wait=4, warmup=1, active=1), on_trace_ready=check) as own:
            while not os.path.exists("enough"):
                model(torch.ones(1, 2)).sum().backward()
                optimizer.step()
                time.sleep(0.02)
                own.step()
    """
    monkeypatch.chdir(tmp_path)
    with LocalClient() as client:
        name = client.submit(write_script(tmp_path, script), max_restarts=0).name
        wait_for(lambda: client.get(name).status.progress, "a step")
        outcomes = set()

        def has_seen_both():
            try:
                outcomes.add(f"cut short: {client.profile(name, 50).steps < 6}")
            except Error as error:
                outcomes.add(str(error))
            return len(outcomes) > 1

        wait_for(has_seen_both, lambda: outcomes, interval=0.013)
        assert outcomes == {
            "cut short: True",
            "rank 0: the script is running a profiler of its own. Try again when that has ended",
        }
        (tmp_path / "enough").touch()
        assert client.wait(name).status.phase == "Succeeded"
