"""`retry` and `--from-step`. The reference is a run with no fault."""

import dataclasses
import json
import logging
import types

import pytest
import torch

import ddpjob
from ddpjob.agent.kept_output import ATTEMPTS, KeptOutput
from ddpjob.agent.spawn import hooks
from ddpjob.session.going_back import go_back_once
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from ddpjob.wire.settings import JobSettings
from ddpjob_operator import Error, LocalClient
from ddpjob_operator.client.checkpoints import checkpoints_in
from ddpjob_operator.client.outputs import output_at
from support.local import TRAINEE
from support.trainee import Trainee, assert_same_bits
from support.waiting import wait_for
from support.workers import on_one_worker

LOG = logging.getLogger(__name__)


class OnVolume:
    def __init__(self, folder):
        self.folder = self.place = folder
        self.settings = JobSettings(output_dir=str(folder), job_id="job")

    def commit(self, step, name=None, run="."):
        store, stamp, contents = Store(self.folder / run, keep=9), Stamp(step, 1, step), {"state.pt": [b"state"]}
        return store.commit(stamp, contents) if name is None else store.commit_named(name, stamp, contents)

    def go_back(self, step):
        go_back_once(self.folder, dataclasses.replace(self.settings, from_step=step), LOG)

    def counting(self):
        return {name: int(path.name.split("-")[1]) for name, path in Store(self.folder).latest().items()}

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def damage(self, step):
        (self.folder / f"checkpoints/step-{step}-a1/state.pt").write_bytes(b"wrong")


class InBucket(OnVolume):
    def __init__(self, folder, uri):
        super().__init__(folder / "writer")
        self.place = uri
        self.bucket, self._nodes = Bucket(uri), (folder / f"node-{number}" for number in range(9))

    def commit(self, step, name=None, run="."):
        super().commit(step, name, run)
        remote = Checkpoints(self.bucket if run == "." else self.bucket.at(run), keep=9)
        remote.send(Store(self.folder / run).latest()[name], name)

    def go_back(self, step):
        """On a new node each time, which has none of the last one's files."""
        (folder := next(self._nodes)).mkdir()
        go_back_once(folder, JobSettings(str(folder), self.bucket.uri, from_step=step, job_id="job"), LOG)

    def counting(self):
        return {each.name: each.step for each in reversed(Checkpoints(self.bucket).all_folders()) if each.counts}

    def files(self):
        return {name: self.bucket.read(name) for name in self.bucket.list()}

    def damage(self, step):
        (name,) = (name for name in self.bucket.list() if f"step-{step}-" in name and name.endswith("state.pt"))
        self.bucket.put(name, b"wrong")


@pytest.fixture(params=["volume", "bucket"])
def output(request, tmp_path):
    on_volume = request.param == "volume"
    output = OnVolume(tmp_path) if on_volume else InBucket(tmp_path, request.getfixturevalue("s3").new_uri())
    for step, name in [(10, None), (15, "call-1"), (20, None), (25, "best"), (30, None)]:
        output.commit(step, name)
    return output


def test_later_checkpoints_are_set_aside_once_and_never_deleted(output):
    def states():
        return sum(str(name).endswith("state.pt") for name in output.files())

    output.go_back(20)
    assert (output.counting(), states()) == ({None: 20, "call-1": 15}, 5)
    listed = checkpoints_in(output_at(output.place))
    assert sorted(each.step for each in listed if each.state == "set aside") == [25, 30]
    for step in range(41, 51):
        output.commit(step)
    output.go_back(20)  # as after a fault that came before the operator had heard of any step
    assert (output.counting(), states()) == ({None: 50, "call-1": 15}, 9 + 3)


@pytest.mark.parametrize(
    ("prepare", "step", "message"),
    [
        (lambda output: None, 25, "has no checkpoint of it. Choose one of the steps 10, 20, 30"),
        (lambda output: output.damage(20), 20, r"damaged \(state.pt does not match its checksum\).* steps 10, 30\."),
        (lambda output: output.commit(5, run="run-2"), 20, r"holds several runs \(., run-2\)"),
    ],
)
def test_nothing_changes_where_the_job_cannot_go_back(output, prepare, step, message):
    prepare(output)
    before = output.files()
    with pytest.raises(ddpjob.Error, match=message):
        output.go_back(step)
    assert output.files() == before


def test_a_retry_goes_back_once_and_ends_in_the_same_bits(tmp_path, undisturbed):
    trainee = Trainee()
    trainee.output = tmp_path / "out"
    with LocalClient() as client:
        options = {"workers_per_node": 2, "max_restarts": 0, "spec": {"checkpoint": {"everySteps": 4, "keep": 9}}}
        old = client.submit(TRAINEE, ["--fault", "1,1,stepped,22,raise"], output_path=trainee.output, **options).name
        with pytest.raises(Error, match="two jobs cannot share"):
            client.retry(old)
        assert client.wait(old, timeout=120).status.phase == "Failed"
        history = trainee.history()

        new = client.retry(old, ["--fault", "1,0,stepped,14,kill"], from_step=8, max_restarts=1).name
        status = client.wait(new, timeout=120).status
        assert status.phase == "Succeeded"
        first, second = (" ".join(line.text for line in client.logs(new, attempt=number)) for number in (1, 2))
        assert "going back to step 8" in first and "resuming at step 8 " in first
        assert "going back" not in second and "resuming at step 1" in second
        assert client.retry(new, spec={"suspend": True}).spec.checkpoint.from_step is None

    assert_same_bits(trainee.weights(), undisturbed().weights())
    assert trainee.history() == undisturbed().history()
    (copy,) = trainee.output.glob("set-aside-*-metrics.jsonl")
    assert [json.loads(line) for line in copy.read_text().splitlines()] == history
    assert {12, 16, 20} <= {int(each.name.split("-")[3]) for each in trainee.output.glob("checkpoints/set-aside-*")}
    (log,) = trainee.output.glob(f"logs/{old}-????????/attempt-1/rank-1.*")
    assert "ValueError: bad batch on rank 1" in log.read_text()


def test_the_flags_of_run_set_the_checkpoints_and_take_a_job_in_a_bucket_back(start, s3, undisturbed):
    flags = ["--workers-per-node", 2, "--checkpoint-every-steps", 10, "--keep", 4, "--max-restarts", 0]
    failed = start(*flags, TRAINEE, "--fault", "1,1,forward,50,raise")
    assert failed.fails()["reason"] == "RestartLimitExceeded"
    folders = sorted(failed.output.glob("checkpoints/step-*"))
    assert [each.name for each in folders] == [f"step-{step}-a1" for step in (20, 30, 40, 50)]
    bucket = Bucket(uri := s3.new_uri())
    for folder in folders:
        Checkpoints(bucket, keep=4).send(folder)
    bucket.put("metrics.jsonl", (failed.output / "metrics.jsonl").read_bytes())

    run = start("--nodes", 2, "--from-step", 30, TRAINEE, "--fault", "1,0,stepped,35,kill-agent", uri=uri)
    assert run.succeeds()["attempt"] == 2
    assert run.printed.count("going back to step 30") == 1
    assert_same_bits(ddpjob.load_weights(uri), undisturbed().weights())
    assert [each.step for each in Checkpoints(bucket).folders() if not each.counts] == [50, 40]
    (log,) = (name for name in bucket.list() if name.endswith("/attempt-2/rank-0.0.log"))
    assert b"resuming at step 3" in bucket.read(log)


def test_a_bad_interval_is_named_by_its_field(start):
    run = start("--checkpoint-every-seconds", -1, TRAINEE)
    run.ends(2)
    assert "checkpoint.everySeconds: Invalid value: -1" in run.printed


def test_a_script_that_is_only_watched_fails_instead_of_training_on(tmp_path):
    def train():
        hooks.install()
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()

    with pytest.raises(ddpjob.Error, match="cannot go back to step 5: the script is only watched"):
        on_one_worker(train, DDPJOB_OUTPUT_DIR=tmp_path, DDPJOB_SEED=1, DDPJOB_FROM_STEP=5)


def test_old_attempts_of_lost_nodes_leave_the_bucket_too(tmp_path, s3):
    logs = Bucket(uri := s3.new_uri()).at("logs")
    for name in ("train-1/attempt-1", "train-1/attempt-10", "other-2/attempt-1"):
        logs.put(f"{name}/rank-0.0.log", b"line")
    config = types.SimpleNamespace(job="train", job_uid="1", output_dir=tmp_path, output_uri=uri)
    KeptOutput(config).begin_attempt(ATTEMPTS + 1, is_first_node=True)
    wait_for(lambda: len(logs.list()) < 3, "the oldest attempt to go")
    assert logs.list().keys() == {"train-1/attempt-10/rank-0.0.log", "other-2/attempt-1/rank-0.0.log"}
