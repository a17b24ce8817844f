import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess

import pytest

from support.cluster import ENVIRONMENT, SYSTEM, ClusterJob, get, kubectl, leader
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


def call(token, body, trusted=True):
    """Over a forward of its own, since kubectl ends one when the server drops a connection."""
    authority = base64.b64decode(get(*SYSTEM, "secret", "ddpjob-operator-tls")["data"]["ca.crt"]).decode()
    context = ssl.create_default_context(cadata=authority if trusted else None)
    with forwarded_port() as port, contextlib.closing(http.client.HTTPConnection(HOST)) as connection:
        connection.sock = context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30), server_hostname=HOST)
        connection.request("POST", "/v1/sync", body, {"Authorization": f"Bearer {token}"} if token else {})
        return connection.getresponse().status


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
