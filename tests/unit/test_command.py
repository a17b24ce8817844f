"""The command, as far as it needs no cluster and starts no job."""

import json
import os
import socket
import subprocess
import sys

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from ddpjob_operator.client.command import main
from ddpjob_operator.spec.manifest import read_manifest
from support.local import DDPJOB, ROOT
from support.manifests import BAD_SPECS, FILES, manifest
from support.plain import AWKWARD_ARGUMENTS


@pytest.fixture
def ddpjob(tmp_path, monkeypatch, capfd):
    """Returns the exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    (tmp_path / "train.py").touch()

    def run(*arguments, given=None):
        result = CliRunner().invoke(main, arguments, input=given, catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr + capfd.readouterr().err

    return run


def test_a_dry_run_prints_a_manifest_with_the_arguments_as_typed(ddpjob):
    arguments = [*AWKWARD_ARGUMENTS, "1e-3", "y", "--", "-n"]
    options = ["--nodes", "2", "--gpus-per-node", "8", "-e", "A=$(B)", "--claim", "c", "--output-path", "runs/a"]
    code, printed, said = ddpjob("submit", "./train.py", *options, "--dry-run", "--", *arguments)
    job = read_manifest(printed.encode(), "printed")
    assert (code, job.spec.program, job.spec.nodes, job.spec.workers) == (0, ["train.py", *arguments], 2, 8)
    assert (job.spec.env[0].value, job.spec.checkpoint.claim_name, job.spec.checkpoint.path) == ("$$(B)", "c", "runs/a")
    assert (job.name[:6], job.spec.code.archive.parts) == ("train-", 1)
    assert "would ship 1 file(s)" in said


def test_a_uri_as_output_path_takes_the_place_of_a_manifests_claim_and_the_other_way_round(ddpjob):
    def storage(before, *options):
        job = json.dumps(manifest({"module": "a", "checkpoint": before}))
        return json.loads(ddpjob("submit", "-", *options, "--dry-run", "-ojson", given=job)[1])["spec"]["checkpoint"]

    moved = storage({"claimName": "c", "path": "a", "keep": 1}, "--output-path=s3://b/x", "--secret=keys")
    assert moved == {"uri": "s3://b/x", "secretName": "keys", "keep": 1}
    assert storage({"uri": "s3://b/x"}, "--claim=c") == {"claimName": "c"}
    assert storage({"uri": "s3://b/x"}, "--output-path=a") == {"uri": "s3://b/x", "path": "a"}


def test_submit_turns_protect_off_in_a_way_that_yaml_keeps(ddpjob):
    assert yaml.safe_load(ddpjob("submit", "train.py", "--protect", "off", "--dry-run")[1])["spec"]["protect"] == "off"


def test_options_override_a_manifest_whose_script_is_shipped(ddpjob):
    job = manifest({"script": "train.py", "nodes": 4, "resources": {"limits": {"cpu": "1"}}})
    job["metadata"] |= {"labels": {"team": "a"}, "uid": "old", "resourceVersion": "7"}
    printed = json.loads(ddpjob("submit", "-", "--nodes=2", "--dry-run", "-ojson", given=json.dumps(job))[1])
    with_claim = json.dumps(manifest({"module": "a", "checkpoint": {"claimName": "c"}}))
    assert "claimName" not in ddpjob("submit", "-", "--claim=", "--dry-run", given=with_claim)[1]
    assert printed["metadata"] == {"name": "test", "labels": {"team": "a"}}
    assert printed["spec"] == {**job["spec"], "nodes": 2, "code": printed["spec"]["code"]}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["missing.py"], 1, "the script 'missing.py' is not a file"),
        (["train.py", "--lr", "1"], 2, "The script's own options go after --"),
        (["train.py", "--nodes", "0"], 1, "spec.nodes in body should be greater than or equal to 1"),
        (["train.py", "--name", "My_Job"], 1, "metadata.name"),
        (["train.py", "-r", "requirements.txt"], 1, "the requirements file 'requirements.txt' is not a file"),
        (["train.py", "-e", "NO_SUCH_VARIABLE"], 2, "is not set in this shell"),
        (["train.py", "--output-path", "https://b/x"], 1, "is not a bucket's URI"),
        (["train.py", "--output-path", "s3://b/x", "--claim", "c"], 1, "Leave out one of them"),
        (["train.py", "--code", "nowhere"], 1, "is not a folder"),
        ([__file__], 1, "is outside"),
        (["ignored.py"], 1, "would not be shipped"),
    ],
)
def test_a_mistake_in_submit_is_named(ddpjob, tmp_path, arguments, code, message):
    (tmp_path / "ignored.py").touch()
    (tmp_path / ".gitignore").write_text("ignored.py")
    result = ddpjob("submit", "--dry-run", *arguments)
    assert (result[:2], message in result[2]) == ((code, ""), True), result


@pytest.mark.parametrize(("data", "message"), FILES.values(), ids=FILES)
def test_validate_takes_a_good_file_and_names_the_line_in_a_bad_one(ddpjob, data, message):
    code, printed, said = ddpjob("validate", "-", given=data)
    assert (code, message or " is valid\n") == (int(message is not None), message or printed[-10:])
    assert (message or "") in said


def kubeconfig(port, name="a"):
    cluster = {"name": name, "cluster": {"server": f"https://127.0.0.1:{port}"}}
    return yaml.dump(
        {"current-context": name, "clusters": [cluster], "contexts": [{"name": name, "context": {"cluster": name}}]}
    )


def test_trouble_with_the_kubeconfig_gets_one_line(ddpjob, tmp_path, monkeypatch):
    def problem(*arguments):
        code, printed, said = ddpjob(*arguments)
        assert (code, printed, said.count("\n")) == (1, "", 1), said
        return said

    assert "there is no kubeconfig at" in problem("list")
    for text in ("a: [", "just words", "contexts: 3"):
        (tmp_path / "kubeconfig").write_text(text)
        assert "cannot use the kubeconfig" in problem("describe", "a")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        (tmp_path / "kubeconfig").write_text(kubeconfig(port))
        (tmp_path / "second").write_text(kubeconfig(f"{port}/second", "b"))
        monkeypatch.setenv("KUBECONFIG", "kubeconfig:second")  # as to kubectl, the first file's context counts
        assert f"cannot reach the cluster at https://127.0.0.1:{port}: Connection refused" in problem("list")
        assert f"127.0.0.1:{port}/second: Connection refused" in problem("--context", "b", "delete", "a")
    assert "no context 'c'. Give --context with one of: a, b" in problem("logs", "a", "--context", "c")
    assert "cannot name a namespace" in problem("list", "-n", "../a")


def test_the_schema_takes_the_examples_and_refuses_misspellings(ddpjob):
    schema = json.loads(ddpjob("schema")[1])
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in (ROOT / "examples").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    passed = {name for name, (spec, _) in BAD_SPECS.items() if validator.is_valid(manifest(spec))}
    assert passed and all(
        any("Invalid value" in each and "body" not in each for each in BAD_SPECS[name][1]) for name in passed
    )


def test_a_shell_and_kubectl_complete_commands_and_options():
    script = f"""
        source <({DDPJOB} completion bash)
        COMP_WORDS=(ddpjob su) COMP_CWORD=1
        _ddpjob_completion {DDPJOB}
        echo ${{COMPREPLY[@]}}
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "submit suspend\n"
    completer = DDPJOB.with_name("kubectl_complete-ddpjob")
    assert subprocess.check_output([completer, "logs", "--fol"], text=True) == "--follow\n:4\n"


def test_help_and_validate_import_nothing_heavy():
    def imported(*arguments):
        environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
        said = subprocess.run([sys.executable, DDPJOB, *arguments], capture_output=True, text=True, env=environment)
        return {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}

    heavy = {"torch", "kubernetes", "aiohttp", "kopf", "rich", "pydantic"}
    assert imported("--help") & heavy == set()
    assert imported("validate", ROOT / "examples/classifier.yaml") & heavy == {"pydantic"}
