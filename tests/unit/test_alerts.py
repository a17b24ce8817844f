"""The chart's alerts and dashboard, through promtool and helm."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/ddpjob"
ALERTS = CHART / "files/alerts.yaml"
DASHBOARD = CHART / "files/dashboard.json"
MONITORING = ROOT / "tests/monitoring"


def run(tool, *arguments):
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)(f"this test needs {tool} on PATH")
    done = subprocess.run([tool, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(kind, *settings):
    text = run("helm", "template", CHART, "--namespace=system", *(f"--set={each}" for each in settings))
    return [each for each in yaml.safe_load_all(text) if each and each["kind"] == kind]


def rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def test_the_rule_tests_pass():
    run("promtool", "test", "rules", MONITORING / "alerts.yaml")


def test_the_rule_tests_show_each_alert_firing_and_not_firing():
    tests = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["tests"]
    shown = {(check["alertname"], bool(check["exp_alerts"])) for test in tests for check in test["alert_rule_test"]}
    assert shown == {(rule["alert"], fires) for rule in rules() for fires in (True, False)}


def test_each_alert_links_to_its_own_section():
    sections = re.findall(r"^## (DDPJob\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in rules()}
    assert links == {section: f"docs/alerts.md#{section.lower()}" for section in sections}


def test_the_prometheus_rule_holds_the_plain_file():
    (rule,) = rendered("PrometheusRule", "metrics.prometheusRule.enabled=true")
    assert rule["spec"] == yaml.safe_load(ALERTS.read_text())


def test_the_prometheus_rule_takes_labels_and_a_prefix_for_its_links():
    prefix = "https://git.example.com/ddpjob/"
    settings = ("enabled=true", "labels.release=monitoring", f"runbookUrlPrefix={prefix}")
    (rule,) = rendered("PrometheusRule", *(f"metrics.prometheusRule.{each}" for each in settings))
    assert rule["metadata"]["labels"]["release"] == "monitoring"
    links = [each["annotations"]["runbook_url"] for each in rule["spec"]["groups"][0]["rules"]]
    assert links == [prefix + each["annotations"]["runbook_url"] for each in rules()]


def test_alerts_and_dashboard_are_off_by_default():
    assert rendered("PrometheusRule") == rendered("ConfigMap") == []


def test_only_the_operator_may_name_another_namespace():
    monitors = rendered("PodMonitor", "metrics.podMonitor.enabled=true")
    honors = {each["metadata"]["name"]: each["spec"]["podMetricsEndpoints"][0].get("honorLabels") for each in monitors}
    assert honors == {"ddpjob-operator": True, "ddpjob-jobs": None}


@pytest.mark.parametrize(("given", "namespace"), [("", "system"), ("grafana", "grafana")])
def test_the_dashboard_is_labelled_for_the_sidecar(given, namespace):
    (config_map,) = rendered("ConfigMap", "metrics.dashboard.enabled=true", f"metrics.dashboard.namespace={given}")
    assert config_map["metadata"]["namespace"] == namespace
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert config_map["data"] == {"ddpjob.json": DASHBOARD.read_text()}


def test_a_healthy_job_fills_every_panel_but_the_gpus_and_fires_no_alert(tmp_path):
    variables = {"$namespace": "ml", "$job": "demo", "$__rate_interval": "4m", "$__range": "1h"}
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    checks = []
    for query in [*queries, "absent(ALERTS)"]:
        filled = re.sub(r"\$\w+", lambda variable: variables[variable[0]], query)
        samples = [] if "ddpjob_gpu_memory_bytes" in query else [{"labels": "{}", "value": 1}]
        checks.append({"expr": f"group({filled})", "eval_time": "30m", "exp_samples": samples})
    series = yaml.safe_load((MONITORING / "healthy-job.yaml").read_text())
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.yaml")
