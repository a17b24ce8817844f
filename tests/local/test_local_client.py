import asyncio
import contextlib
import importlib
import inspect
import threading
from os import environ

import pytest

import ddpjob
from ddpjob_operator import Client, Error, InvalidJob, JobFailed, JobNotFound, LocalClient
from ddpjob_operator.client import function, history
from ddpjob_operator.local import claims
from support.line import fit_and_check
from support.local import TRAINEE, write_script
from support.trainee import Trainee
from support.waiting import wait_for


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LocalClient() as client:
        yield client


def can_be_claimed(folder):
    with contextlib.suppress(Error), claims.claim_output(claims.Output(folder)):
        return True
    return False


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(each) for name, each in inspect.getmembers(kind, callable) if name[0] != "_"}

    assert methods(LocalClient) == methods(Client)


def test_fit_learns_a_line_inside_a_running_event_loop_as_in_a_notebook(client):
    async def cell():
        return fit_and_check(client)

    assert ddpjob.load_weights(asyncio.run(cell()).checkpoint).keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_a_failure_in_fit_is_raised_with_the_workers_traceback(client):
    def explode():
        raise KeyError(f"no such column on rank {environ['RANK']}")

    with pytest.raises(
        JobFailed, match=r"(?s)RestartLimitExceeded.*in explode.*KeyError: 'no such column on rank 0'"
    ) as raised:
        client.fit(explode, max_restarts=0, quiet=True)
    assert raised.value.job.status.last_failure.rank == 0


def test_a_job_is_scaled_suspended_and_resumed_without_losing_a_step(client, tmp_path):
    name = client.submit(TRAINEE, ["--pace", "0.05", "--epochs", "30"], output_path="out").name
    trainee = Trainee()
    trainee.output, trainee.describe = tmp_path / "out", lambda: client.get(name).status
    trainee.trains(workers=1)
    client.scale(name, 2)
    trainee.trains(workers=2)
    client.scale(name, 1)
    client.suspend(name)
    assert client.wait(name, "Suspended", timeout=90).status.last_checkpoint.step == trainee.steps()[-1].step
    wait_for(lambda: can_be_claimed(trainee.output), "a suspended job to let go of its folder")
    trainee.hurry()
    client.resume(name)
    status = client.wait(name, timeout=90).status
    assert (status.phase, status.restarts) == ("Succeeded", 0)
    assert [row["step"] for row in trainee.history()] == list(range(1, 391))
    assert [each.nodes for each in status.attempts] == [1, 2, 1]
    with pytest.raises(Error, match="has succeeded, and cannot change"):
        client.resume(name)
    client.delete(name)
    assert client.list() == []


def test_a_command_is_found_in_the_jobs_folder_and_waits_for_no_gang(client, tmp_path):
    write_script(tmp_path, "#!/bin/sh\n", "project/run.sh")
    (tmp_path / "project/run.sh").chmod(0o755)
    name = client.submit(code="project", spec={"command": ["./run.sh"], "scheduling": {"gang": "volcano"}}).name
    status = client.wait(name, timeout=90).status
    assert status.phase == "Succeeded"
    # Time in a queue is not counted, and an agent takes longer than this to start.
    assert status.clock.active_seconds > (status.completion_time - status.start_time).total_seconds() + 0.05


def test_the_history_passes_over_lines_that_the_script_wrote_itself():
    lines = [b'{"step": 1, "split": "train"}\n', b"epoch,loss\n", b'{"step": 2, "loss": "inf"}\n', b'{"step": 3, "lo']
    assert history.in_lines(lines) == [{"step": 2, "loss": float("inf")}]


def test_a_module_whose_name_only_begins_like_ours_travels_with_its_function(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_script(tmp_path, "def train(): return 'its body'", "ddpjob_train.py")
    files = function.pack(importlib.import_module("ddpjob_train").train, None, None)
    assert b"its body" in files[".ddpjob-fit/call.pickle"]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda client: client.fit(lambda a, b: 0), Error, r"but it takes \(a, b\)"),
        (lambda client: client.fit(print, threading.Lock()), Error, "cannot be sent to the workers: cannot pickle"),
        (lambda client: client.fit(print, bytes(21 * 2**20)), Error, "is 21.0 MiB, and up to 20.0 MiB"),
        (lambda client: client.fit("train.py"), Error, "For a script, use submit"),
        (lambda client: client.fit(print, nodes=0), InvalidJob, "spec.nodes: Invalid value: 0"),
        (lambda client: client.fit(print, node=2), TypeError, "unknown option 'node'"),
        (lambda client: client.submit("missing.py"), Error, "'missing.py' is not a file"),
        (lambda client: client.submit(TRAINEE, "--lr 1"), InvalidJob, "Give a list"),
        (lambda client: client.submit(TRAINEE, name="My Job"), InvalidJob, "metadata.name"),
        (lambda client: client.get("other"), JobNotFound, "has no job 'other'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_made(client, tmp_path, call, kind, message):
    with pytest.raises(kind, match=message):
        call(client)
    assert list(tmp_path.iterdir()) == []
