"""What Prometheus sees of a job with one fault."""

import json
import re

from support.cluster import ClusterJob, attempt_command, get, kubectl, leader, metrics_of, prometheus
from support.local import ROOT
from support.waiting import wait_for


def queries_in(value):
    if isinstance(value, dict) and "expr" in value:
        return [value["expr"]]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [query for part in parts for query in queries_in(part)]


def value_of(query):
    return float(wait_for(lambda: prometheus(query), query, interval=0.5)[0]["value"][1])


def test_the_dashboard_has_data_for_a_job_with_a_kill_and_its_last_values_outlive_its_pods():
    job = ClusterJob.trainee("scraped", "--pace", 0.05, "--epochs", 1000, checkpoint={"everySeconds": 3})
    job.trains()
    samples = value_of('sum(ddpjob_samples_total{ddpjob="scraped"}) > 100')
    job.signal_worker(1, "KILL")
    job.trains(after_attempt=1)

    variables = {"namespace": "default", "job": "scraped", "__rate_interval": "1m", "__range": "1h"}
    queries = queries_in(json.loads((ROOT / "charts/ddpjob/files/dashboard.json").read_text()))
    assert len(queries) > 20
    for query in (re.sub(r"\$\{?(\w+)\}?", lambda found: variables[found[1]], each) for each in queries):
        wait_for(lambda query=query: prometheus(query) or "gpu_memory" in query, query, interval=0.5)
    assert value_of('ddpjob_restarts_total{namespace="default",ddpjob="scraped",reason="WorkerCrashed"} > 0') == 1
    assert value_of('sum(ddpjob_samples_total{ddpjob="scraped"})') >= samples
    assert value_of('sum(resets({__name__="ddpjob_data_wait_seconds_total",ddpjob="scraped"}[5m]))') == 0
    assert value_of('sum(resets(ddpjob_time_seconds_total{ddpjob="scraped"}[5m]))') == 0
    for pod in (job.pods()[0], leader()):
        checked = attempt_command("promtool", "check", "metrics", given=metrics_of(pod))
        assert (checked.returncode, checked.stderr) == (0, "")

    job.patch(activeDeadlineSeconds=1)
    status = job.ends("Failed")
    last = job.steps()[-1].step
    assert (status["reason"], status["lastCheckpoint"]["step"]) == ("DeadlineExceeded", last)
    assert value_of('ddpjob_step{ddpjob="scraped",pod=~"ddpjob-operator.*"}') == last
    loss = value_of('ddpjob_reported{ddpjob="scraped",name="loss",pod=~"ddpjob-operator.*"}')
    assert loss == status["progress"]["metrics"]["loss"]
    assert len(get("configmaps", "-l", "ddpjob.dev/job=scraped")["items"]) == 1

    kubectl("delete", "ddpjob", job.name)
    wait_for(lambda: not get("pods,configmaps", "-l", "ddpjob.dev/job=scraped")["items"], "all to go", interval=1)
    assert "scraped" not in metrics_of(leader())
