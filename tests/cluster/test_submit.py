"""From a folder to a job and back, with the command alone."""

import hashlib
import json
import os
import random
import re
import subprocess

import pytest
import yaml

from ddpjob import load_weights
from ddpjob_operator import JobFailed
from support.cluster import ENVIRONMENT, VOLUME, ClusterJob, client, get, kubectl
from support.line import fit_and_check
from support.local import DDPJOB, write_script
from support.plain import AWKWARD_ARGUMENTS
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.wheels import write_greeting_wheel

SCRIPT = """
    import hashlib, json, os, pathlib, sys, time
    import torch, ddpjob, greeting
    from mine.model import build

    run = ddpjob.init()
    files = sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file() and "cache" not in str(path))
    digest = hashlib.sha256(pathlib.Path("table.bin").read_bytes()).hexdigest()
    print(greeting.WORD, os.environ["DDPJOB_ATTEMPT"], run.rank, json.dumps([sys.argv[1:], files, digest]))
    model, loader = run.prepare(build(), torch.utils.data.DataLoader(torch.ones(64, 1)), accumulate=False)
    for x in run.steps(loader, 600):
        run.backward(model(x).mean())
        model.zero_grad()
        run.report(loss=0.5)
        time.sleep(0 if (run.output_dir / "hurry").exists() else 0.2)
"""


def attempt(*arguments, cwd=None, **environment):
    command = [DDPJOB, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=ENVIRONMENT | environment, capture_output=True, text=True)


def ddpjob(*arguments, cwd=None):
    done = attempt(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def problem(*arguments, **options):
    done = attempt(*arguments, **options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    write_script(folder, SCRIPT)
    write_script(folder, "import torch\nbuild = lambda: torch.nn.Linear(1, 1)", "mine/model.py")
    for name, text in {".gitignore": "*.log", "old.log": "", ".env": "TOKEN=1", ".git/HEAD": ""}.items():
        write_script(folder, text, name)
    (folder / "table.bin").write_bytes(random.Random(0).randbytes(11 * 2**20))
    # The cluster reaches no package index.
    (folder / "requirements.txt").write_text("--no-index\n--find-links .\ngreeting\nnumpy\n")
    write_greeting_wheel(folder)
    return folder


def test_a_project_is_submitted_followed_scaled_suspended_resumed_and_deleted(project, tmp_path):
    def status():
        return json.loads(ddpjob("describe", "mine", "-o", "json"))["status"]

    def trains(attempt):
        wait_for(lambda: f"hello {attempt} 0" in followed.read_text(), lambda: followed.read_text() + job.describe())
        job.wait(lambda status: status["progress"]["step"] > status["attempts"][-1].get("firstStep", 1000))

    digest = hashlib.sha256((project / "table.bin").read_bytes()).hexdigest()
    command = ["submit", "train.py", "--name", "mine", "-r", "requirements.txt", "--follow", "--", *AWKWARD_ARGUMENTS]
    with (followed := tmp_path / "followed").open("w") as log:
        following = subprocess.Popen([DDPJOB, *command], cwd=project, env=ENVIRONMENT, stdout=log, stderr=log)
    try:
        wait_for(lambda: "ddpjob/mine created" in followed.read_text(), followed.read_text)
        job = ClusterJob("mine")
        job.wait(lambda status: "progress" in status)
        (project / "mine/model.py").write_text("raise SystemExit(1)")
        assert "exists already" in problem("submit", "train.py", "--name", "mine", cwd=project)
        assert ddpjob("scale", "mine", 2) == "ddpjob/mine scaled\n"
        trains(2)
        assert re.match(r"NAME +PHASE +NODES +STEP.*\nmine +Running +2/2 +\d+/600 +0 ", ddpjob("list"))
        ddpjob("scale", "ddpjob/mine", "--nodes", 1)
        trains(3)  # or the last attempt would log that its global batch has changed
        ddpjob("suspend", "mine", "--wait")
        stopped_at = status()["lastCheckpoint"]["step"]
        assert ddpjob("describe", "mine").splitlines()[2] == "  To carry on: ddpjob resume mine"
        job.hurry()
        ddpjob("resume", "mine")
        assert following.wait(120) == 0, followed.read_text()
    finally:
        following.kill()

    files = [".gitignore", "greeting-1-py3-none-any.whl", "mine/model.py", "requirements.txt", "table.bin", "train.py"]
    greetings = re.findall(r"^\[rank (\d)\] hello (\d) (\d) (.*)", followed.read_text(), re.MULTILINE)
    last = str(status()["attempt"])
    assert {("0", "1", "0"), ("0", "2", "0"), ("1", "2", "1"), ("0", last, "0")} <= {each[:3] for each in greetings}
    assert len(set(greetings)) == len(greetings)
    assert all(json.loads(each[3]) == [AWKWARD_ARGUMENTS, files, digest] for each in greetings)
    assert followed.read_text().count("Successfully installed greeting-1\n") == 3  # once in each pod
    assert [lock.read_text() for lock in job.output.glob("requirements-*.lock")] == ["greeting==1\n"]
    assert re.search(rf"\n +{last} +[.#]{{24}} .* {stopped_at} to 600 +Succeeded\n", ddpjob("describe", "mine"))
    assert re.fullmatch(rf"\[rank 0\] hello {last} .*\n", ddpjob("logs", "mine", "--tail", 1))
    assert [row["step"] for row in job.history()] == list(range(1, 601))
    assert json.loads((job.output / "status.json").read_text())["phase"] == "Succeeded"
    plugin = {"PATH": f"{DDPJOB.parent}:{os.environ['PATH']}"}
    listed = subprocess.check_output(["kubectl", "ddpjob", "list", "-A", "-o", "yaml"], env=ENVIRONMENT | plugin)
    assert "mine" in [each["metadata"]["name"] for each in yaml.safe_load(listed)["items"]]
    assert "Did you mean mine?" in problem("logs", "mime")

    assert len(get("configmaps", "-l", "ddpjob.dev/job=mine")["items"]) == 12
    assert ddpjob("delete", "mine") == "ddpjob/mine deleted\n"
    wait_for(lambda: not kubectl("get", "pods,configmaps", "-l", "ddpjob.dev/job=mine"), "all to go", interval=1)


def test_fit_learns_a_line_in_an_image_with_only_torch_and_raises_a_workers_error(torch_image, tmp_path):
    class InThatImage:
        logs = client().logs

        def fit(self, train, **options):
            return client().fit(train, image=torch_image, **options)

    result = fit_and_check(InThatImage())
    client().delete(result.job.name)
    assert_same_bits(load_weights(result.download(tmp_path)), load_weights(VOLUME / result.checkpoint))

    def explode(config):
        raise KeyError(config["column"])

    with pytest.raises(JobFailed, match=r"(?s)in explode.*KeyError: 'age'") as raised:
        client().fit(explode, {"column": "age"}, max_restarts=0)
    first_screen = "\n".join(ddpjob("describe", raised.value.job.name).splitlines()[:24])
    assert re.search(r"(?s)Failed \(RestartLimitExceeded\).*rank 0, exit code 1.*in explode\n.*KeyError", first_screen)


def test_what_keeps_a_job_from_running_is_on_the_first_screen(tmp_path):
    write_script(tmp_path, "")
    where = ["--context=kind-ddpjob", "--namespace=default"]
    hint = attempt("submit", "train.py", "--name", "greedy", "--gpus-per-node", 9, *where, cwd=tmp_path).stderr
    assert hint.endswith(f"ddpjob logs -f greedy {' '.join(where)}\n")
    ClusterJob("greedy").waits_for("Unschedulable")
    heading, why, advice = ddpjob("describe", "greedy").splitlines()[:3]
    assert (heading, "Insufficient nvidia.com/gpu" in why) == ("greedy: Pending (Unschedulable)", True)
    assert "Ask for fewer GPUs" in advice

    (tmp_path / "requirements.txt").write_text("--no-index\nno-such-package")
    done = attempt("submit", "train.py", "-r", "requirements.txt", "--follow", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search("SetupFailed: pip cannot install requirements.txt: .*no-such-package", done.stderr), done.stderr


def test_no_permission_no_resource_and_no_job_each_get_one_line_and_leave_nothing(namespace, tmp_path):
    def kubeconfig(token=None, path=""):
        config = json.loads(kubectl("config", "view", "--raw", "-o", "json"))
        config["clusters"][0]["cluster"]["server"] += path
        config["users"][0]["user"] = {"token": token} if token else config["users"][0]["user"]
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return "--kubeconfig", tmp_path / "kubeconfig", "-n", namespace

    folder = tmp_path / "project"
    write_script(folder, "")
    token = kubectl("-n", namespace, "create", "token", "default").strip()
    assert "Ask for the role `edit`" in problem("list", *kubeconfig(token))
    assert "does not accept your credentials" in problem("list", *kubeconfig("stale"))
    # Below this path the real server knows no such resource, as one without the chart does.
    assert "Install the ddpjob chart" in problem("describe", "a", *kubeconfig(path="/apis/unknown.test/v1/x/y/z"))
    assert "there is no job 'a' in the namespace" in problem("suspend", "a", "-n", namespace)
    assert "there is no namespace nowhere" in problem("submit", "train.py", "-n", "nowhere", cwd=folder)

    # The code can be sent, but not handed to the job.
    kubectl("-n", namespace, "create", "role", "some", "--verb=create,delete", "--resource=ddpjobs,configmaps")
    kubectl("-n", namespace, "create", "rolebinding", "some", "--role=some", f"--serviceaccount={namespace}:default")
    wait_for(lambda: "cannot patch" in problem("submit", "train.py", *kubeconfig(token), cwd=folder), "the role")
    assert (
        kubectl("-n", namespace, "get", "ddpjobs") + kubectl("-n", namespace, "get", "cm", "-l", "ddpjob.dev/job") == ""
    )


@pytest.mark.soak
def test_the_doctor_finds_that_two_nodes_share_no_volume_and_leaves_nothing():
    done = attempt("doctor", "--nodes", 2, "--cluster", "--claim", "")
    assert re.findall(r"\[rank (\d)\] ok +all-reduce", done.stdout) == ["0", "1"], done.stdout + done.stderr
    assert re.search(r"\[rank 0\] FAILED +volume .* rank 1's files are not in it", done.stdout)
    assert (done.returncode, "doctor" in ddpjob("list")) == (1, False)


@pytest.mark.soak
def test_the_full_doctor_trains_through_two_faults_to_the_same_bits_and_leaves_no_job():
    report = ddpjob("doctor", "--cluster", "--full")
    assert re.match(r"ddpjob \S+ on Kubernetes v1\.\d+\S*, 2 nodes with 0 GPU", report), report
    assert re.search(r"ok +worker killed +\S+ s to the next step", report), report
    assert re.search(r"ok +pod deleted +\S+ s to the next step, and 0 step", report), report
    assert re.search(r"ok +same bits +(\w{16}) with the faults, and \1 without", report), report
    assert "doctor" not in ddpjob("list")
