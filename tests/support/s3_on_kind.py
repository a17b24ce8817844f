"""SeaweedFS inside the kind cluster, and Secrets with its keys."""

import contextlib
import os
import re
import subprocess
import uuid

from support.cluster import ENVIRONMENT, attempt_command, command, kubectl
from support.s3 import KEY, SECRET
from support.waiting import wait_for

# A closed port, where a client with no keys would ask a cloud's metadata address.
NO_IDENTITY = {
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "GCE_METADATA_IP": "127.0.0.1:1",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:1",
}
_NODE, _PORT = "ddpjob-control-plane", 8333
_OPTIONS = (
    "server -dir=/data -ip=127.0.0.1 -ip.bind=0.0.0.0 -master.telemetry=false -master.peers=none "
    f"-master.volumeSizeLimitMB=256 -volume.max=100 -s3 -s3.port={_PORT} -s3.port.iceberg=0"
)


class S3OnKind:
    def __init__(self):
        self._namespace = f"s3-{uuid.uuid4().hex[:6]}"
        self._scope = ("-n", self._namespace)

    @contextlib.contextmanager
    def running(self):
        if image := os.environ.get("DDPJOB_S3_IMAGE"):
            command("kind", "load", "docker-image", "--name", "ddpjob", "--nodes", _NODE, image)
        kubectl("create", "namespace", self._namespace)
        with contextlib.ExitStack() as undo:
            undo.callback(kubectl, "delete", "namespace", self._namespace, "--wait=false")
            self._start(image or "chrislusf/seaweedfs")
            forward = ["kubectl", *self._scope, "port-forward", "--address=127.0.0.1", "pod/s3", f":{_PORT}"]
            process = undo.enter_context(subprocess.Popen(forward, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True))
            undo.callback(process.kill)
            self._url = "http://" + re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]

            def takes_a_write():
                self._request("PUT", "bucket")
                body = ["--data", "ready" * 10_000, "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
                return self._request("PUT", "bucket/ready", *body).returncode == 0

            wait_for(takes_a_write, lambda: f"the S3 server\n{kubectl(*self._scope, 'logs', 's3')}", 60, interval=0.3)
            yield self

    def secret(self, namespace="default", key=SECRET):
        """Returns its name."""
        name = f"keys-{uuid.uuid4().hex[:6]}"
        endpoint = f"http://s3.{self._namespace}.svc:{_PORT}"
        entries = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": key, "AWS_ENDPOINT_URL": endpoint, **NO_IDENTITY}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}
        kubectl("-n", namespace, "create", "-f", "-", given=secret)
        return name

    def new_uri(self):
        return f"s3://bucket/{uuid.uuid4().hex[:8]}"

    def has(self, uri):
        return self._request("GET", uri.removeprefix("s3://")).returncode == 0

    def _start(self, image):
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, **NO_IDENTITY}
        container = {
            "name": "s3",
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "args": _OPTIONS.split(),
            "env": [{"name": name, "value": value} for name, value in keys.items()],
            "readinessProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 1},
        }
        pod = {"nodeName": _NODE, "containers": [container], "terminationGracePeriodSeconds": 0}
        service = {"selector": {"app": "s3"}, "ports": [{"port": _PORT}]}
        metadata = {"name": "s3", "labels": {"app": "s3"}}
        kubectl(*self._scope, "wait", "--for=create", "serviceaccount/default", "--timeout=60s")
        for kind, spec in (("Pod", pod), ("Service", service)):
            body = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
            kubectl(*self._scope, "create", "-f", "-", given=body)
        kubectl(*self._scope, "wait", "--for=condition=Ready", "pod/s3", "--timeout=180s")

    def _request(self, method, path, *options):
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        curl = ["curl", "--silent", "--fail", "--max-time", "20", "--noproxy", "*", "-X", method, *signing, *options]
        return attempt_command(*curl, f"{self._url}/{path}")
