import json
import re
import subprocess
import urllib.error
import urllib.request

import pytest

from support.cluster import ENVIRONMENT, ClusterJob, kubectl
from support.waiting import wait_for

CALL = json.dumps({"sequence": 1, "state": {"address": "127.0.0.1", "port": 1}}).encode()


@pytest.fixture
def call():
    forward = ["kubectl", "-n", "ddpjob-system", "port-forward", "service/ddpjob-operator", ":8080"]
    with subprocess.Popen(forward, stdout=subprocess.PIPE, env=ENVIRONMENT, text=True) as process:
        address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]

        def call(token, body=CALL):
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            try:
                return urllib.request.urlopen(urllib.request.Request(f"http://{address}/v1/sync", body, headers)).status
            except urllib.error.HTTPError as error:
                return error.code

        yield call
        process.terminate()


def test_the_rendezvous_hears_only_the_pods_of_jobs(call):
    job = ClusterJob.apply("guarded", script="a.py", podTemplate={"spec": {"schedulerName": "nobody"}})
    (pod,) = wait_for(job.pod_names, "the pod", interval=0.3)
    bound = ("--bound-object-kind=Pod", f"--bound-object-name={pod}")

    def token(*options):
        return kubectl("create", "token", "default", *options).strip()

    good = token("--audience=ddpjob.dev/rendezvous", *bound)
    assert call(good) == 200
    assert call(None) == call("nonsense") == 401
    assert call(token(*bound)) == 401, "another audience"
    assert call(token("--audience=ddpjob.dev/rendezvous")) == 401, "bound to no pod"
    assert call(good, b"{}") == 400
    assert call(good, b" " * 300_000) == 413
