"""Jobs with a bucket and no claim, and downloads. This machine has neither the keys nor a route to the bucket."""

import hashlib
import json
import re
import subprocess
import sys

import pytest
import torch

import ddpjob as library
from ddpjob_operator.client.request import request_for
from support.cluster import CLAIM, ENVIRONMENT, ClusterJob, client, config_map, get, kubectl
from support.local import DDPJOB, write_script
from support.s3_on_kind import KEY, NO_IDENTITY, SECRET, S3OnKind
from support.trainee import TRAINEE, assert_same_bits
from support.waiting import wait_for

SIZE = ("--epochs", "10")
READERS = ("pods", "-l", "ddpjob.dev/reads")


@pytest.fixture(scope="module")
def bucket(cluster):
    with S3OnKind().running() as server:
        yield server


def attempt(*arguments, cwd=None):
    return subprocess.run([DDPJOB, *map(str, arguments)], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)


def ddpjob(*arguments, cwd=None):
    done = attempt(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def lose_all_pods(job):
    kubectl(*job.scope, "delete", "pods", "-l", f"ddpjob.dev/job={job.name}", "--force", "--grace-period=0")


def test_a_job_that_loses_all_its_pods_ends_in_the_same_bits_and_gives_its_model(
    bucket, torch_image, undisturbed, tmp_path
):
    uri, secret = bucket.new_uri(), bucket.secret()
    trainee = {"script": TRAINEE.name, "code": config_map("trainee", TRAINEE)}
    storage = {"uri": uri, "secretName": secret, "everySteps": 10}
    paced = [*SIZE, "--pace", "0.6"]
    job = ClusterJob.apply("bucketed", image=torch_image, nodes=2, args=paced, checkpoint=storage, **trainee)
    saved = job.wait(lambda status: status.get("lastCheckpoint"))["lastCheckpoint"]
    assert saved["path"].startswith(f"{uri}/checkpoints/step-{saved['step']}-a1")
    rival = ClusterJob.apply("rival", checkpoint={**storage, "uri": f"{uri}/"}, **trainee)
    assert re.search(r"\n\d+ +1 .* complete +checkpoints/step-", ddpjob("checkpoints", job.name))
    assert f"the job bucketed uses '{uri}'" in rival.waits_for("OutputInUse")
    client().delete(rival.name)

    lose_all_pods(job)
    job.wait(lambda status: status["attempt"] > 1 and status["phase"] == "Running")
    for pod in job.pod_names():
        kubectl("exec", pod, "--", "touch", "/ddpjob/volume/output/hurry")
    status = job.ends("Succeeded")
    assert (status["attempts"][-1]["firstStep"] >= saved["step"], status["restarts"]) == (True, 0)
    assert "NoCheckpointClaim" not in job.event_reasons()

    # A job on a claim starts from these weights, and has no steps of its own to change them.
    start = {**CLAIM, "initFrom": uri, "secretName": secret}
    heir = ClusterJob.apply("heir", args=["--epochs", "0"], checkpoint=start, **trainee)
    ddpjob("download", job.name, cwd=tmp_path)
    expected, copy = undisturbed(*SIZE).weights(), tmp_path / job.name
    assert_same_bits(torch.load(copy / "model.pt"), expected)
    assert_same_bits(library.load_weights(copy), expected)
    assert [json.loads(line)["step"] for line in (copy / "metrics.jsonl").open()] == list(range(1, 131))
    assert re.search(rf"\nOutput +{uri}\nKeys +from the Secret {secret}\n", ddpjob("describe", job.name))
    heir.ends("Succeeded")
    assert_same_bits(heir.weights(), expected)
    assert get(*READERS)["items"] == []


@pytest.mark.soak
def test_a_failed_job_shows_its_lost_pods_log_and_is_retried_from_an_earlier_step(bucket, undisturbed, tmp_path):
    start = "run = ddpjob.init"
    script = write_script(tmp_path / "code", TRAINEE.read_text().replace(start, f"print('hello', attempt)\n{start}"))
    storage = {"uri": bucket.new_uri(), "secretName": bucket.secret(), "everySteps": 4, "keep": 20}
    spec = {"checkpoint": storage, "failurePolicy": {"fatalExitCodes": [7]}}
    arguments = ["--pace", "0.5", "--fault", "2,1,stepped,0,exit7"]
    old = ClusterJob(client().submit(script, arguments, code=tmp_path / "code", workers_per_node=2, spec=spec).name)
    earlier = old.wait(lambda status: status.get("lastCheckpoint"))["lastCheckpoint"]["step"]
    old.wait(lambda status: status["lastCheckpoint"]["step"] > earlier)
    kubectl("delete", "pod", old.pod_names()[0], "--wait=false")
    old.ends("Failed")
    assert re.findall(r"hello (\d)", ddpjob("logs", old.name, "--rank", 1)) == ["1", "2"]

    ddpjob("retry", old.name, "--name", "back", "--from-step", earlier, "--", "--pace", 0)
    assert ClusterJob("back").ends("Succeeded")["attempts"][0]["firstStep"] == earlier
    ddpjob("download", "back", cwd=tmp_path)
    assert_same_bits(torch.load(tmp_path / "back/model.pt"), undisturbed().weights())
    assert any(each.state == "set aside" for each in client().checkpoints("back"))


@pytest.mark.soak
def test_a_watched_script_finds_its_own_checkpoint_on_a_new_pod_in_a_restricted_namespace(bucket, namespace, tmp_path):
    script = """
        import os, pathlib, time

        own = pathlib.Path(os.environ["DDPJOB_OUTPUT_DIR"], "saved/epoch-1.txt")
        if own.exists():
            own.with_name("found.txt").write_text(own.read_text())
        else:
            own.parent.mkdir()
            own.write_text(f"{os.environ['DDPJOB_ATTEMPT']} {own}")
            time.sleep(600)
    """
    scope, uri = ("-n", namespace), bucket.new_uri()
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    kubectl(*scope, "create", "rolebinding", "user", "--clusterrole=edit", f"--serviceaccount={namespace}:default")
    write_script(tmp_path / "code", script)
    storage = ["--output-path", uri, "--secret", bucket.secret(namespace)]
    assert "no volume" not in ddpjob("submit", "train.py", "--name", "own", *storage, *scope, cwd=tmp_path / "code")
    job = ClusterJob("own", namespace)
    wait_for(lambda: bucket.has(f"{uri}/saved/epoch-1.txt"), job.describe, 120, interval=0.3)
    lose_all_pods(job)
    assert job.ends("Succeeded")["attempt"] == 2

    config = json.loads(kubectl("config", "view", "--raw", "-o", "json"))
    config["users"][0]["user"] = {"token": kubectl(*scope, "create", "token", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    ddpjob("download", "own", "copy", "--only", "saved", "--kubeconfig", "kubeconfig", *scope, cwd=tmp_path)
    assert (tmp_path / "copy/saved/found.txt").read_text() == "1 /ddpjob/volume/output/saved/epoch-1.txt"


def test_a_missing_secret_and_wrong_keys_fail_the_job_before_it_trains_and_show_no_key(bucket, tmp_path):
    def apply(name, secret):
        options = {"name": name, "env": NO_IDENTITY, "output_path": bucket.new_uri(), "secret": secret}
        created = client().create(request_for({"command": ["true"]}, name, options, {}))
        assert created.spec.checkpoint.claim_name is None  # though the namespace has the default claim
        return ClusterJob(name)

    wrong_key = f"{SECRET}-mistyped"
    causes = {
        apply("mistyped", bucket.secret(key=wrong_key)): "the server refuses (SignatureDoesNotMatch)",
        apply("keyless", "absent"): "the Secret 'absent' under checkpoint.secretName does not exist",
    }
    for job, cause in causes.items():
        status = job.ends("Failed")
        assert (status["reason"], status["attempt"], cause in status["message"]) == ("SetupFailed", 0, True), status
        done = attempt("download", job.name, cwd=tmp_path)
        assert done.returncode == 1
        assert re.fullmatch(r'ddpjob: error: .*(the server refuses|secret "absent" not found).*\n', done.stderr)
        shown = ddpjob("describe", job.name) + job.logs() + kubectl("get", "ddpjobs,pods,events", "-o", "json")
        assert not re.search(f"{KEY}|{SECRET}", shown + done.stderr)
    assert (get(*READERS)["items"], list(tmp_path.iterdir())) == ([], [])


def test_a_download_from_a_claim_takes_private_files_and_no_link_that_leads_out(torch_image, tmp_path):
    program = """
        cd $DDPJOB_OUTPUT_DIR && umask 077 && mkdir -p best && head -c 30000000 /dev/urandom > best/weights &&
        sha256sum < best/weights > sum && ln -s $PWD/best latest && ln -s /etc/passwd users && ln -s .. others
    """
    job = ClusterJob.apply("private", image=torch_image, command=["sh", "-c", program], checkpoint=CLAIM)
    job.ends("Succeeded")
    killed = "import os, ddpjob_operator as d; (out := d.Client().output('private')).files(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", killed], env=ENVIRONMENT).returncode == -9
    wait_for(lambda: [pod["status"]["phase"] for pod in get(*READERS)["items"]] == ["Succeeded"], "the reader's end")

    said, copy = ddpjob("download", job.name, cwd=tmp_path), tmp_path / job.name
    assert re.findall(r"'(\w+)' is left out", said) == ["others", "users"]
    assert [path.name for path in copy.iterdir() if path.is_symlink()] == ["latest"]
    assert hashlib.sha256((copy / "latest/weights").read_bytes()).hexdigest() == (copy / "sum").read_text()[:64]
    assert get(*READERS)["items"] == []
