"""Jobs whose output is in a bucket on a real S3 server. Each node has a local folder of its own, as a pod does."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

import ddpjob
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from support.frameworks import FRAMEWORKS, HARNESS, OFFLINE, assert_same, results_in
from support.local import TRAINEE, parent_of, write_script
from support.protected import torchrun
from support.s3 import KEY, READER, SECRET
from support.trainee import FULL_STORMS, SCRIPTS, assert_same_bits
from support.waiting import wait_for


def condition_of(run):
    return next((each for each in run.status.get("conditions", []) if each["type"] == "CheckpointsWritten"), {})


def stored_step(uri):
    return Checkpoints(Bucket(uri)).newest_step() or 0


def kill_all_nodes(run):
    for pid, name in run.processes().items():
        if name == "ddpjob-agent":
            os.kill(pid, signal.SIGKILL)


def test_a_job_that_loses_all_its_nodes_ends_in_the_same_bits(start, s3, undisturbed):
    uri = s3.new_uri()
    run = start(uri=uri, script=TRAINEE, args=["--pace", "0.1"], nodes=2, checkpoint={"everySteps": 4, "keep": 2})
    wait_for(lambda: stored_step(uri) >= 8, run.describe)
    kill_all_nodes(run)
    status, whole = run.succeeds(), undisturbed()
    assert "from the checkpoint" in run.printed
    assert_same_bits(ddpjob.load_weights(f"{uri}/model.pt"), whole.weights())
    assert_same_bits(ddpjob.load_weights(uri), whole.weights())
    assert_same_bits(ddpjob.load_weights(status["lastCheckpoint"]["path"]), whole.weights())
    bucket = Bucket(uri)
    assert [json.loads(line) for line in bucket.read("metrics.jsonl").splitlines()] == whole.history()
    assert json.loads(bucket.read("status.json"))["phase"] == "Succeeded"
    assert (status["outputPath"], status["protection"]) == (uri, "Exact")
    assert [folder.counts for folder in Checkpoints(bucket).folders()] == [True, True]


def test_every_rank_of_a_watched_script_finds_rank_0s_own_checkpoint(start, s3, tmp_path):
    def epoch_and_pid():
        pid, epoch = ((tmp_path / "progress").read_text() if (tmp_path / "progress").exists() else "").split() or (0, 0)
        return int(epoch), int(pid)

    def start_of(attempt):
        files = [tmp_path / f"start-{attempt}-{rank}" for rank in range(2)]
        wait_for(lambda: all(file.exists() and file.read_text() for file in files), run.describe)
        (epoch,) = {int(file.read_text()) for file in files}
        return epoch

    uri = s3.new_uri()
    run = start(uri=uri, script=SCRIPTS / "saves_by_itself.py", args=[tmp_path], nodes=2)
    epoch, pid = wait_for(lambda: (found := epoch_and_pid())[0] >= 3 and found, run.describe)
    os.kill(pid, signal.SIGKILL)
    assert start_of(attempt=2) >= epoch
    wait_for(lambda: any(f"epoch-{epoch + later}/" in name for name in Bucket(uri).list() for later in (3, 4, 5)), uri)
    kill_all_nodes(run)
    resumed = start_of(attempt=3)
    assert resumed >= epoch + 3
    (tmp_path / "hurry").touch()
    run.succeeds()
    bucket = Bucket(uri)
    assert [int(bucket.read(f"total-{rank}.txt")) for rank in range(2)] == [2 * sum(range(41))] * 2
    assert [bucket.read(f"{rank}/train.log") for rank in range(2)] == [b"done"] * 2
    # Deletions are sent last, so the killed nodes may have taken some along. The script never repeats those.
    unsent = {f"epoch-{older}/state.pt" for older in range(resumed - 1)}
    assert bucket.at("logs/checkpoints").list().keys() - unsent == {"epoch-39/state.pt", "epoch-40/state.pt"}


@pytest.mark.parametrize("outage", ["frozen", *["stopped"] * FULL_STORMS])
@pytest.mark.storm
def test_an_outage_delays_commits_and_no_step_or_restart(start, s3, tmp_path, outage):
    uri, arguments = s3.new_uri(), ["--pace", "0.05", "--epochs", "1000"]
    run = start(uri=uri, script=TRAINEE, args=arguments, workersPerNode=2, checkpoint={"everySteps": 5})
    wait_for(lambda: "lastCheckpoint" in run.status, run.describe)
    with getattr(s3, outage)():
        back_at = time.monotonic() + 60 * FULL_STORMS
        wait_for(lambda: "delayed" in condition_of(run).get("message", ""), run.describe)
        step = run.steps()[-1].step
        wait_for(lambda: run.steps()[-1].step > step + 20 and time.monotonic() > back_at, run.describe, 200)
        os.kill(run.worker(1), signal.SIGKILL)
        run.trains(after_attempt=1)
        run.process.send_signal(signal.SIGINT)
        wait_for(lambda: "ddpjob-rank0" not in run.processes().values(), run.describe)
        last = run.steps()[-1].step
        assert run.status["lastCheckpoint"]["step"] <= step
    assert run.ends(128 + signal.SIGINT)["lastCheckpoint"]["step"] == last
    assert Checkpoints(Bucket(uri)).fetch_newest(tmp_path / "copy", pytest.fail, marks=False)[1].step == last


@pytest.mark.soak
def test_no_part_of_an_upload_is_left_after_a_kill_and_a_later_commit(start, s3):
    uri = s3.new_uri()
    run = start(uri=uri, script=TRAINEE, args=["--pace", "0.3", "--ballast", "40"], checkpoint={"everySteps": 2})

    def is_stopped_in_an_upload():
        if s3.unfinished_uploads(uri):
            os.kill(agent, signal.SIGSTOP)
            if s3.unfinished_uploads(uri):
                return True
            os.kill(agent, signal.SIGCONT)
        return False

    agent = parent_of(parent_of(run.trains().pid))
    wait_for(is_stopped_in_an_upload, run.describe)
    os.kill(agent, signal.SIGKILL)
    wait_for(lambda: run.status["attempt"] == 2, run.describe)
    run.hurry()
    run.succeeds()
    assert s3.unfinished_uploads(uri) == []
    assert all(folder.counts for folder in Checkpoints(Bucket(uri)).all_folders())


@pytest.mark.soak
def test_every_node_loads_the_newest_named_checkpoint_and_a_later_job_starts_from_it(start, s3, tmp_path):
    script = """
        import torch, ddpjob
        torch.distributed.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Embedding(600, 512).requires_grad_(False), torch.nn.Linear(512, 1))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        guard = ddpjob.protect(wrapped, optimizer)
        torch.save(model.state_dict(), guard.output_dir / "first.pt")
        for step in guard(range(2)):
            wrapped(torch.tensor([step])).sum().backward()
            optimizer.step()
            guard.save("best")
            loaded = ddpjob.load_weights(guard.output_dir / "checkpoints/best")
            torch.testing.assert_close(loaded, dict(model.state_dict()), atol=0, rtol=0)
            if torch.distributed.get_rank() == 0:
                torch.save({"step": step}, guard.output_dir / "own.pt")
            torch.distributed.barrier()
            assert ddpjob.load_weights(guard.output_dir / "own.pt") == {"step": step}
    """
    uri, later = s3.new_uri(), s3.new_uri()
    options = {"script": write_script(tmp_path, script), "failurePolicy": {"maxRestarts": 0}}
    start(uri=uri, nodes=2, **options).succeeds()
    start(uri=later, checkpoint={"initFrom": f"{uri}/checkpoints/best"}, **options).succeeds()
    assert_same_bits(ddpjob.load_weights(f"{later}/first.pt"), ddpjob.load_weights(f"{uri}/checkpoints/best"))
    assert len(Bucket(f"{uri}/checkpoints/_frozen").list()) == 1


@pytest.mark.timeout(600)
@pytest.mark.soak
def test_trainer_ends_with_its_best_model_on_every_node_also_after_all_were_lost(start, s3, tmp_path):
    uri, script, environment = s3.new_uri(), FRAMEWORKS / "with_trainer.py", {**OFFLINE, "EPOCHS": "2"}
    uses = ["twice", "best", "keeps_all"]
    run = start(uri=uri, script=HARNESS, args=["--pace", "0.1", script, *uses], nodes=2, env=environment)
    wait_for(lambda: Checkpoints(Bucket(uri)).newest_version("call-1"), run.describe, seconds=240, interval=0.2)
    kill_all_nodes(run)
    status = run.ends(0, seconds=300)
    assert (status["attempt"], status["protection"]) == (2, "Exact"), run.describe()
    torchrun(tmp_path / "plain", script, *uses, **environment)
    for rank, plain in enumerate(results_in(tmp_path / "plain")):
        stored = torch.load(io.BytesIO(Bucket(uri).read(f"rank-{rank}.pt")), weights_only=False)
        assert_same([stored["weights"], stored["outputs"]], [plain["weights"], plain["outputs"]])


BAD = {
    "a missing bucket": ("s3://missing/out", {}, "the bucket does not exist"),
    "a wrong secret": ("s3://bucket/out", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-not"}, "SignatureDoesNotMatch"),
    "a wrong key": ("s3://bucket/out", {"AWS_ACCESS_KEY_ID": f"{KEY}-not"}, "InvalidAccessKeyId"),
    "no right to write": ("s3://bucket/out", {"AWS_ACCESS_KEY_ID": READER}, "AccessDenied"),
}


@pytest.mark.parametrize(("uri", "environment", "cause"), BAD.values(), ids=BAD)
def test_a_bucket_that_cannot_be_used_fails_the_job_before_it_trains(start, s3, uri, environment, cause):
    run = start(uri=uri, command=["true"], env=environment)
    status = run.fails()
    assert (status["attempt"], status["reason"]) == (0, "SetupFailed")
    assert f"{uri} cannot hold the job's output" in status["message"]
    assert cause in status["message"]
    assert not any(word in run.describe() for word in (KEY, SECRET, "Traceback"))


@pytest.mark.parametrize("uri", ["s3://", "s3:/bucket/x", "ftp://host/x", "s3://b/../x", "s3://id:hidden@b/x"])
def test_a_mistyped_uri_is_refused_and_makes_no_folder(tmp_path, uri):
    command = [sys.executable, "-m", "ddpjob_operator", "run", "--output-dir", uri, TRAINEE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "s3://bucket/folder" in done.stderr
    assert "hidden" not in done.stderr


def test_load_weights_says_what_is_wrong_with_a_uri(s3, monkeypatch, tmp_path):
    with pytest.raises(ddpjob.Error, match="there is no checkpoint at s3://bucket/nothing"):
        ddpjob.load_weights("s3://bucket/nothing")
    torch.save([1], tmp_path / "list.pt")
    Bucket("s3://bucket").put("list.pt", (tmp_path / "list.pt").read_bytes())
    with pytest.raises(ddpjob.Error, match=r"^s3://bucket/list\.pt holds a list"):
        ddpjob.load_weights("s3://bucket/list.pt")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(ddpjob.Error, match=r"does not answer \(connection refused\)"):
            ddpjob.load_weights("s3://bucket/out")
