import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
import time
import uuid

import pytest

from support.cluster import ENVIRONMENT, SYSTEM, ClusterJob, get, kubectl, leader, signal_container
from support.waiting import wait_for

HOST = "ddpjob-operator.ddpjob-system.svc"


@contextlib.contextmanager
def forwarded_port():
    forward = ["kubectl", *SYSTEM, "port-forward", leader()["metadata"]["name"], ":8080"]
    with subprocess.Popen(forward, stdout=subprocess.PIPE, env=ENVIRONMENT, text=True) as process:
        try:
            yield int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        finally:
            process.terminate()


@contextlib.contextmanager
def connected(trusted=True):
    """Over a forward of its own, since kubectl ends one when the server drops a connection."""
    authority = base64.b64decode(get(*SYSTEM, "secret", "ddpjob-operator-tls")["data"]["ca.crt"]).decode()
    context = ssl.create_default_context(cadata=authority if trusted else None)
    with forwarded_port() as port, contextlib.closing(http.client.HTTPConnection(HOST)) as connection:
        connection.sock = context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30), server_hostname=HOST)
        yield connection


def post(connection, token, body):
    connection.request("POST", "/v1/sync", body, {"Authorization": f"Bearer {token}"} if token else {})
    with connection.getresponse() as response:
        response.read()
        return response.status


def call(token, body, trusted=True):
    with connected(trusted) as connection:
        return post(connection, token, body)


def test_the_rendezvous_hears_only_a_jobs_own_pods_and_only_over_tls():
    jobs = [ClusterJob.apply(name, script="a.py", podTemplate={"spec": {"schedulerName": "nobody"}}) for name in "ab"]
    own, other = (
        ("--bound-object-kind=Pod", f"--bound-object-name={wait_for(job.pod_names, 'the pod')[0]}") for job in jobs
    )
    uid = get("ddpjob", "a")["metadata"]["uid"]
    body = json.dumps({"job_uid": uid, "sequence": 1, "state": {"address": "127.0.0.1", "port": 1}})

    def token(*options):
        return kubectl("create", "token", "default", *options).strip()

    audience = "--audience=ddpjob.dev/rendezvous"
    good = token(audience, *own)
    assert call(good, body) == 200
    assert call(None, body) == call("nonsense", body) == 401
    assert call(token(*own), body) == 401, "another audience"
    assert call(token(audience), body) == 401, "bound to no pod"
    assert call(token(audience, *other), body) == 403, "another job's"
    assert call(good, "{}") == 400
    assert call(good, " " * 270_000) == 413
    with pytest.raises(ssl.SSLCertVerificationError):
        call(good, body, trusted=False)


def reviews_so_far():
    metrics = kubectl("get", "--raw", "/metrics")
    return sum(map(float, re.findall(r'(?m)^apiserver_request_total\{.*resource="tokenreviews".*\} (\S+)', metrics)))


def test_false_tokens_keep_no_silent_node_alive_and_get_few_reviews():
    job = ClusterJob.apply("silent", command=["sleep", "1000"], checkpoint={"saveTimeoutSeconds": 0})
    job.wait(lambda status: status["phase"] == "Running")
    (pod,) = job.pods()
    claims = {"kubernetes.io": {"pod": {"uid": pod["metadata"]["uid"]}}, "exp": time.time() + 3600}
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    before, started = reviews_so_far(), time.monotonic()
    signal_container(pod, "SIGSTOP")
    try:
        with connected() as connection:

            def is_lost():
                assert post(connection, f"e30.{payload}.{uuid.uuid4().hex}", "{}") == 401
                return job.status.get("lastFailure", {}).get("reason") == "NodeLost"

            wait_for(is_lost, job.describe, seconds=60, interval=0.01)
    finally:
        signal_container(pod, "SIGCONT")
    # One a second, and a few for the first false token and for real pods.
    assert reviews_so_far() - before < time.monotonic() - started + 10
