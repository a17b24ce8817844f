import json
import re

import pytest
import yaml
from click.testing import CliRunner

from ddpjob_operator.client.command import main
from support.cluster import ClusterJob, attempt_command, command, get, kubectl, refusal
from support.local import ROOT
from support.manifests import BAD_SPECS, FILES


@pytest.mark.parametrize("name", FILES)
def test_validate_and_the_api_server_agree(name, tmp_path):
    (tmp_path / "job.yaml").write_bytes(FILES[name][0])
    if name == "a key twice":  # kubectl would send only the second, in silence
        path = "/apis/ddpjob.dev/v1/namespaces/default/ddpjobs?dryRun=All&fieldValidation=Strict"
        server = attempt_command("kubectl", "create", "--raw", path, "-f", tmp_path / "job.yaml")
        assert 'duplicate field "spec.nodes"' in server.stderr
    else:
        server = attempt_command("kubectl", "create", "--dry-run=server", "-f", tmp_path / "job.yaml")
    ours = CliRunner().invoke(main, ["validate", str(tmp_path / "job.yaml")], catch_exceptions=False)
    assert (server.returncode, ours.exit_code) == (int(FILES[name][1] is not None),) * 2, server.stderr
    assert all(each in server.stderr for each in BAD_SPECS.get(name, (None, []))[1]), server.stderr


def test_the_api_server_takes_every_manifest_of_the_examples_and_the_docs(namespace):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    blocks = [block for page in pages for block in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    texts = [text for text in blocks if "\nkind: " in text] + [
        each.read_text() for each in ROOT.glob("examples/**/*.yaml")
    ]
    for text in texts:
        assert "(server dry run)" in kubectl("-n", namespace, "create", "--dry-run=server", "-f", "-", given=text)


def test_defaults_are_filled_in_and_only_some_fields_may_change():
    template = {"spec": {"nodeSelector": {"a": "b"}}}
    job = ClusterJob.apply(
        "fixed", script="a.py", suspend=True, podTemplate=template, resources={"limits": {"cpu": 0.5}}
    )
    spec = get("ddpjob", "fixed")["spec"]
    assert (spec["nodes"], spec["checkpoint"]["keep"], spec["failurePolicy"]["maxRestarts"]) == (1, 3, 5)
    changes = {
        "script": "b.py",
        "image": "added",
        "args": ["x"],
        "checkpoint": {"keep": 4},
        "env": [{"name": "A"}],
        "resources": {"limits": {"cpu": 1}},
        "podTemplate": {"spec": {"nodeSelector": {"a": "c"}}},
    }
    for field, value in changes.items():
        message = refusal("patch", "ddpjob", "fixed", "--type=merge", "-p", json.dumps({"spec": {field: value}}))
        assert f"spec.{field}: Forbidden: is fixed once the job exists" in message
    job.patch(nodes=3, minNodes=2, failurePolicy={"maxRestarts": 9})
    assert job.wait(lambda status: status["observedGeneration"] == 2)["phase"] == "Suspended"
    assert "must not be above nodes" in refusal("scale", "ddpjob", "fixed", "--replicas=1")


def test_kubectl_explains_a_field():
    assert "How many checkpoints stay on the volume" in kubectl("explain", "ddpjob.spec.checkpoint.keep")


def test_the_operator_cannot_read_secrets_or_change_jobs():
    def may(*action):
        account = "system:serviceaccount:ddpjob-system:ddpjob-operator"
        return attempt_command("kubectl", "auth", "can-i", "--as", account, *action).stdout.strip()

    assert may("create", "pods") == may("patch", "pods", "--subresource=status") == "yes"
    assert {may("get", "secrets"), may("update", "ddpjobs"), may("create", "pods", "--subresource=exec")} == {"no"}


def test_the_chart_offers_pod_monitors_and_refuses_an_unknown_value():
    rendered = command("helm", "template", "charts/ddpjob", "--set", "metrics.podMonitor.enabled=true")
    monitors = [each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "PodMonitor"]
    assert [each["spec"]["podMetricsEndpoints"][0]["port"] for each in monitors] == ["metrics", "metrics"]
    assert "PodMonitor" not in command("helm", "template", "charts/ddpjob")
    assert "podMonitr" in attempt_command("helm", "template", "charts/ddpjob", "--set", "metrics.podMonitr=1").stderr
