"""SeaweedFS inside the kind cluster, and Secrets with its keys."""

import contextlib
import re
import subprocess
import uuid

from support.cluster import ENVIRONMENT, attempt_command, command, kubectl

KEY, SECRET = "local-key", "local-secret"  # as in dev/bucket.yaml
# A closed port, where a client with no keys would ask a cloud's metadata address.
NO_IDENTITY = {
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "GCE_METADATA_IP": "127.0.0.1:1",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:1",
}
_PORT = 8333


class S3OnKind:
    def __init__(self):
        self._namespace = f"s3-{uuid.uuid4().hex[:6]}"

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as undo:
            undo.callback(kubectl, "delete", "namespace", self._namespace, "--wait=false")
            command("dev/bucket", self._namespace)
            forward = ["kubectl", "-n", self._namespace, "port-forward", "--address=127.0.0.1", "pod/s3", f":{_PORT}"]
            process = undo.enter_context(subprocess.Popen(forward, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True))
            undo.callback(process.kill)
            self._url = "http://" + re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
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
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        curl = ["curl", "--silent", "--fail", "--max-time", "20", "--noproxy", "*", *signing]
        return attempt_command(*curl, f"{self._url}/{uri.removeprefix('s3://')}").returncode == 0
