"""A real S3 server on 127.0.0.1: SeaweedFS, whose program is `weed`."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from xml.etree import ElementTree

import pytest

from support.waiting import wait_for

KEY, SECRET = "test-key-id", "test-secret-that-must-not-be-shown"
READER = "may-only-read"
_PORTS = ("s3.port", "master.port", "volume.port", "filer.port")


class _NoIdentity(http.server.BaseHTTPRequestHandler):
    """Stands where a client with no keys would ask a cloud's metadata address."""

    def do_GET(self):
        self.send_error(404)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


class S3:
    def __init__(self, folder):
        if shutil.which("weed") is None:
            (pytest.fail if os.environ.get("DDPJOB_REQUIRE_CLUSTER") else pytest.skip)("SeaweedFS is not installed")
        self._folder, self._process = folder, None
        with contextlib.ExitStack() as stack:
            names = [*_PORTS, *(f"{name}.grpc" for name in _PORTS)]
            held = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
            self._ports = {name: each.getsockname()[1] for name, each in held.items()}
        self._metadata = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _NoIdentity)
        threading.Thread(target=self._metadata.serve_forever, daemon=True).start()
        self.url, metadata = f"http://127.0.0.1:{self._ports['s3.port']}", f"127.0.0.1:{self._metadata.server_port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_METADATA_ENDPOINT": f"http://{metadata}",
            "GCE_METADATA_HOST": metadata,
            "GCE_METADATA_IP": metadata,
            "AZURE_MSI_ENDPOINT": f"http://{metadata}",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def start(self):
        (self._folder / "data").mkdir(parents=True, exist_ok=True)
        rights = {KEY: ["Admin"], READER: ["Read", "List"]}
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in rights.items()
        ]
        (self._folder / "users.json").write_text(json.dumps({"identities": users}))
        options = [
            "-s3.config=users.json",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3",
            "-s3.port.iceberg=0",
        ]
        options += ["-master.volumeSizeLimitMB=256", "-volume.max=200", "-master.peers=none"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["weed", "server", "-dir=data", *options, *(f"-{name}={port}" for name, port in self._ports.items())],
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def takes_a_write():
            self.request("PUT", "bucket")
            body = ["--data", "ready" * 10_000, "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
            return self.request("PUT", "bucket/ready", *body).returncode == 0

        wait_for(
            takes_a_write, lambda: f"the S3 server\n{(self._folder / 'log').read_text()[-3000:]}", 60, interval=0.2
        )

    def stop(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.stop()
        self._metadata.shutdown()

    @contextlib.contextmanager
    def frozen(self):
        """Connections are taken and never answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_uri(self):
        return f"s3://bucket/{uuid.uuid4().hex[:8]}/out"

    def unfinished_uploads(self, uri):
        listing = ElementTree.fromstring(self.request("GET", "bucket?uploads=").stdout)
        keys = [upload.findtext("{*}Key") for upload in listing.iterfind("{*}Upload")]
        return [key for key in keys if f"s3://bucket/{key}".startswith(uri)]

    def request(self, method, path, *options):
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        command = ["curl", "--silent", "--fail", "--max-time", "20", "--noproxy", "*", "-X", method, *signing, *options]
        return subprocess.run([*command, f"{self.url}/{path}"], capture_output=True)
