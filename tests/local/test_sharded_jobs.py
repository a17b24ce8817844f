"""With `protect` and faults, a sharded script ends in the same bits as without both under plain torchrun."""

import functools
import os
import random
import re
import signal

import pytest
import torch

import ddpjob
from ddpjob.storage.buckets.client import Bucket
from support.local import ROOT, write_script
from support.protected import HARNESS, PROTECTED, results_in, under_torchrun
from support.sharded import assert_close, in_one_process
from support.trainee import FULL_STORMS, assert_same_bits
from support.waiting import wait_for

SCRIPT = PROTECTED / "sharded.py"
KILLS = 10 if FULL_STORMS else 4
PACED = ["--pace", "0.05", SCRIPT]
NO_COMMITS = {"everySeconds": 3600}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def train(layout, workers):
        return under_torchrun(tmp_path_factory.mktemp("plain"), SCRIPT, layout, workers=workers)

    return train


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp", "2d", "zero", "pipeline"])
@pytest.mark.soak("tp", "hsdp", "2d", "pipeline", "zero")
@pytest.mark.storm
def test_each_layout_survives_kills_in_steps_snapshots_and_commits(start, unbroken, layout):
    chance = random.Random(layout)
    moments = [(chance.randrange(4), chance.randint(4, 60 // KILLS), chance.randrange(20)) for _ in range(KILLS)]
    kills = [word for moment in moments for word in ("--kill", ",".join(map(str, moment)))]
    run = start(
        script=HARNESS,
        args=[*kills, "--in-saves", SCRIPT, layout],
        nodes=2,
        workersPerNode=2,
        checkpoint={"everySteps": 3},
        failurePolicy={"maxRestarts": KILLS},
    )
    status = run.succeeds()
    assert (status["restarts"], status["protection"], status["lastCheckpoint"]["step"]) == (KILLS, "Exact", 80)
    assert len(set(re.findall(r"resuming at step (\d+) from the sharded snapshot", run.printed))) >= KILLS // 2
    assert "WARNING" not in run.printed
    assert_same_bits(results_in(run.output, 4), unbroken(layout, 4))


def test_a_lost_node_resumes_from_the_others_copy_and_planned_stops_repeat_no_step(start, unbroken):
    options = {"script": HARNESS, "args": [*PACED, "hsdp"], "nodes": 2, "workersPerNode": 2, "checkpoint": NO_COMMITS}
    first = start(**options)
    first.trains()
    os.kill(first.agent(2), signal.SIGTERM)
    first.trains(after_attempt=1)
    assert first.repeated_steps() == 0
    os.kill(first.agent(0), signal.SIGKILL)
    first.trains(after_attempt=2)
    assert "with another node's copy of ranks 0, 1" in first.printed
    first.process.send_signal(signal.SIGINT)
    status = first.ends(128 + signal.SIGINT)
    assert status["lastCheckpoint"]["step"] == first.steps()[-1].step
    repeated = first.repeated_steps()

    second = start(**options)
    second.hurry()
    assert second.succeeds()["protection"] == "Exact"
    assert second.repeated_steps() == repeated
    assert_same_bits(results_in(second.output, 4), unbroken("hsdp", 4))


@pytest.mark.soak
def test_where_the_copies_do_not_fit_the_job_says_so_and_a_lost_node_goes_back_to_a_commit(start, tmp_path, unbroken):
    cramped = f"""
        import runpy
        from ddpjob.linux import cgroup

        cgroup.available_bytes = lambda: 2**20
        kept = runpy.run_path({str(HARNESS)!r}, run_name="__main__")
    """
    run = start(script=write_script(tmp_path, cramped), args=[*PACED, "fsdp"], nodes=2, checkpoint={"everySteps": 10})
    wait_for(lambda: list(run.output.glob("checkpoints/step-*")), run.describe)
    os.kill(run.agent(1), signal.SIGKILL)
    run.hurry()
    assert run.succeeds()["protection"] == "Exact"
    assert "The job goes on without copies" in run.printed
    assert re.search(r"resuming at step \d+0 from the checkpoint", run.printed)
    assert_same_bits(results_in(run.output), unbroken("fsdp", 2))


@pytest.mark.soak
def test_a_later_run_keeps_its_snapshots_through_breaks_and_a_lost_node(start, tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        import ddpjob
        from support.local import parent_of
        from support.sharded import build, lay_out, take_step

        dist.init_process_group("gloo")
        for lengths in ([2], [30, 2, 2]):
            model = lay_out(build(), "fsdp")
            optimizer = torch.optim.AdamW(model.parameters())
            guard = ddpjob.protect(model, optimizer)
            for length in lengths:
                for step in guard(range(99)):
                    take_step(model, optimizer, step)
                    if step == length:
                        break
        if os.environ["DDPJOB_ATTEMPT"] == "1":
            if dist.get_rank() == 1:
                os.kill(parent_of(os.getppid()), 9)
            time.sleep(99)
    """
    environment = {"PYTHONPATH": str(ROOT / "tests")}
    run = start(script=write_script(tmp_path, script), nodes=2, checkpoint=NO_COMMITS, env=environment)
    assert run.succeeds()["attempt"] == 2
    assert re.search(r"resuming at step \d+ from the checkpoint .*run-2", run.printed), run.describe()


@pytest.mark.soak
def test_an_elastic_job_carries_on_with_its_own_shards_and_the_copies(start):
    run = start(script=HARNESS, args=[*PACED, "fsdp"], nodes=2, minNodes=1, workersPerNode=2, checkpoint=NO_COMMITS)
    run.trains()
    os.kill(run.agent(0), signal.SIGKILL)
    run.trains(after_attempt=1, workers=2)
    assert "with another node's copy of ranks 0, 1" in run.printed
    run.hurry()
    assert run.succeeds()["protection"] == "Watched"


@pytest.mark.soak
def test_with_a_bucket_a_job_goes_back_and_loads_named_checkpoints_on_every_node(start, s3, tmp_path):
    script = """
        import sys
        import ddpjob
        from support.sharded import assert_close, set_up, take_step, whole_state

        model, optimizer = set_up("fsdp")
        guard = ddpjob.protect(model, optimizer)
        for step in guard(range(int(sys.argv[1]))):
            take_step(model, optimizer, step)
            guard.save("last")
            assert_close(ddpjob.load_weights(guard.output_dir / "checkpoints/last"), whole_state(model))
    """
    uri, environment = s3.new_uri(), {"PYTHONPATH": str(ROOT / "tests")}
    options = {"script": write_script(tmp_path, script), "nodes": 2, "uri": uri, "env": environment}
    start(args=["5"], checkpoint={"everySteps": 2}, **options).succeeds()
    back = start(args=["3"], checkpoint={"fromStep": 2}, **options)
    back.succeeds()
    assert "resuming at step 2 from the checkpoint s3://" in back.printed  # rank 0's copy is on its node alone
    assert_close(ddpjob.load_weights(uri), in_one_process(3))


def test_with_a_bucket_each_node_sends_its_own_shards_and_reads_only_ranges(start, s3, unbroken):
    uri = s3.new_uri()
    options = {"script": HARNESS, "nodes": 2, "uri": uri, "checkpoint": {"everySteps": 5, "keep": 2}}
    run = start(args=[*PACED, "fsdp"], **options)
    run.trains()
    wait_for(lambda: run.status.get("lastCheckpoint"), run.describe)
    for pid, name in run.processes().items():
        if name == "ddpjob-agent":
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: re.search(r"resuming at step \d+ from the checkpoint s3://", run.printed), run.describe)
    status = run.succeeds()
    assert (status["protection"], status["lastCheckpoint"]["step"]) == ("Exact", 80)
    expected, weights = unbroken("fsdp", 2), ddpjob.load_weights(uri)
    assert_same_bits(weights, {key: torch.cat([expected[0, key], expected[1, key]]) for key in weights})
    stored = [name for name in Bucket(uri).list() if name.startswith("checkpoints/")]
    assert len({name.split("/")[1] for name in stored}) == 2
    assert not [name for name in stored if "receipt" in name]

    last = next(name for name in stored if re.search(r"step-80-.*shard-1", name))
    Bucket(uri).put(last, Bucket(uri).read(last)[::-1])
    wider = start(args=[SCRIPT, "fsdp"], **{**options, "nodes": 3})
    wider.succeeds()
    assert re.search(r"skipping the damaged checkpoint .*step-80-.*: shard-1.safetensors does not match", wider.printed)
    assert "from the checkpoint s3://" in wider.printed
