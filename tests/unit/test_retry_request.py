"""What a retry takes from the old job, and when it is refused."""

import pytest
from click.testing import CliRunner

from ddpjob_operator import Error
from ddpjob_operator.client.command.cli import main
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.retrying import request_for_retry

SPEC = {
    "script": "train.py",
    "args": ["--lr", "1"],
    "nodes": 4,
    "minNodes": 3,
    "env": [{"name": "A", "value": "1"}],
    "resources": {"limits": {"cpu": 2, "memory": "1Gi"}},
    "checkpoint": {"claimName": "disk", "keep": 9, "fromStep": 7},
}
CARRIED_ON = {"claimName": "disk", "keep": 9, "path": "train-1234"}


def retry(spec=(), status=(), script=None, module=None, args=None, from_step=None, changes=None, **options):
    metadata = {"name": "train-retry-5f2c", "namespace": "team", "uid": "u", "generation": 1}
    metadata |= {
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {"team": "a", "app.kubernetes.io/instance": "x"},
    }
    status = {"phase": "Failed", "outputPath": "train-1234", **dict(status)}
    old = Job.of({"metadata": metadata, "spec": SPEC | dict(spec), "status": status})
    return request_for_retry(old, script, module, args, from_step, {**options, "spec": changes})


def test_it_has_the_old_jobs_fields_and_output_but_not_its_step_or_its_suspension():
    request = retry({"suspend": True}, {"phase": "Suspended"})
    assert request.spec == SPEC | {"checkpoint": CARRIED_ON}
    assert (request.name[:-4], request.metadata["labels"]) == ("train-retry-", {"team": "a"})


def test_a_bucket_keeps_its_uri_and_path():
    checkpoint = {"uri": "s3://bucket/runs", "path": "one", "secretName": "keys"}
    assert retry({"checkpoint": checkpoint}, {"outputPath": "s3://bucket/runs/one"}).spec["checkpoint"] == checkpoint


def test_what_is_given_replaces_only_that():
    more_memory = {"resources": {"limits": {"memory": "2Gi"}}}
    old = retry()
    assert retry(module="other", args=[], from_step=3, nodes=2, env={"B": "2"}).spec == {
        **{name: value for name, value in old.spec.items() if name != "script"},
        "module": "other",
        "args": [],
        "nodes": 2,
        "minNodes": 2,
        "checkpoint": CARRIED_ON | {"fromStep": 3},
        "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
    }
    assert retry(changes=more_memory).spec["resources"] == {"limits": {"cpu": 2, "memory": "2Gi"}}


def test_memory_in_another_unit_is_refused_before_any_cluster_is_asked():
    done = CliRunner().invoke(main, ["retry", "train", "--memory", "64GB", "--kubeconfig", "missing"])
    assert done.exit_code == 2 and "such as 512Mi or 64Gi" in done.output


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"status": {"phase": "Running"}}, "is Running, and two jobs cannot share .* suspend it first"),
        ({"status": {"phase": "Suspended"}}, "two jobs cannot share"),  # it has just been resumed
        ({"spec": {"checkpoint": {}}}, "has no volume and no bucket"),
        ({"output_path": "other"}, "keeps the job's output"),
        ({"changes": {"checkpoint": {"path": "other"}}}, "keeps the job's output"),
        ({"from_step": 0}, "checkpoint.fromStep: Invalid value: 0"),
        ({"from_step": 5, "status": {"recovery": {"onlyWatched": True}}}, "was only watched"),
        ({"spec": {"script": ".ddpjob-fit/fit.py"}, "code": "."}, "runs a function"),
        ({"args": "--lr 2"}, "Give a list"),
    ],
)
def test_a_retry_that_cannot_work_is_refused(given, message):
    with pytest.raises(Error, match=message):
        retry(**given)
