"""Sends the client's requests to the API server, with the user's kubeconfig.

Every failure is raised as an `Error` of one line, which says what went wrong and how to fix it.
"""

import functools
import json
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import urllib3
import yaml
from kubernetes import config
from kubernetes.client.api_client import ApiClient
from kubernetes.client.configuration import Configuration
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from ddpjob_operator.client.exec_stream import ExecStream
from ddpjob_operator.errors import Error, InvalidJob, Refused, Unreachable
from ddpjob_operator.spec.kubernetes import Object, jobs_path
from ddpjob_operator.spec.metadata import NAMESPACE

Answer = TypeVar("Answer")

_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_OUTAGE_SECONDS = 300
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Connection:
    def __init__(self, kubeconfig: str | os.PathLike[str] | None, context: str | None, namespace: str | None) -> None:
        self.choice = kubeconfig, context
        own_namespace = self._log_in()
        self.namespace = namespace or own_namespace
        if not NAMESPACE.fullmatch(self.namespace):
            raise Error(f"{self.namespace!r} cannot name a namespace. Use lower-case letters, digits and '-'")
        self.jobs = jobs_path(self.namespace)
        self.core = f"/api/v1/namespaces/{self.namespace}"

    def request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        response = self._send(method, path, body, query)
        try:
            answer: Object = json.loads(response.data)
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None
        except ValueError:
            raise Error(f"{self._host} is not a Kubernetes API server. Check the kubeconfig") from None
        return answer

    def items(self, path: str, **query: str) -> Iterator[Object]:
        page = {"limit": "500"}
        while True:
            listed = self.request("GET", path, None, **query, **page)
            yield from listed["items"]
            if not (token := listed["metadata"].get("continue")):
                return
            page["continue"] = token

    def lines(self, path: str, **query: str) -> Iterator[bytes]:
        response = self._send("GET", path, None, query)
        try:
            yield from response
        except urllib3.exceptions.HTTPError as error:
            raise self._unreachable(error) from None
        finally:
            response.close()

    def execute(self, pod_path: str, container: str, command: list[str], has_input: bool = True) -> ExecStream:
        from kubernetes.stream import ws_client

        _, url, headers, *_ = self._client.param_serialize("GET", f"{pod_path}/exec", auth_settings=["BearerToken"])
        query = {
            "container": container,
            "stdin" if has_input else "stderr": "true",
            "stdout": "true",
            "command": command,
        }
        address = f"{url.replace('http', 'ws', 1)}?{urllib.parse.urlencode(query, doseq=True)}"
        try:
            headers = {name.lower(): value for name, value in headers.items()}
            return ExecStream(ws_client.create_websocket(self._client.configuration, address, headers))
        except Exception as error:  # the WebSocket library has its own
            if status := getattr(error, "status_code", None):
                raise self._refusal(status, (getattr(error, "resp_body", None) or b"").decode()) from None
            raise self._unreachable(error) from None

    def reopener(self) -> "Callable[[], Connection]":
        """Makes another to the same place. It can be pickled."""
        return functools.partial(Connection, *self.choice, self.namespace)

    def close(self) -> None:
        self._client.close()

    def _log_in(self) -> str:
        """Returns the context's namespace."""
        configuration = Configuration()
        context, namespace = _load(configuration, *self.choice)
        configuration.retries, configuration.connection_pool_maxsize = False, 64
        # The same context from now on, whatever `kubectl config use-context` does meanwhile.
        self.choice, self._host, self._client = (
            (self.choice[0], context),
            configuration.host,
            ApiClient(configuration),
        )
        return namespace

    def _send(self, method: str, path: str, body: Object | None, query: dict[str, str]) -> Any:
        try:
            return self._send_once(method, path, body, query)
        except Refused as error:
            if error.status != 401:
                raise
        self._log_in()  # as kubectl does, which runs a credential plugin again
        return self._send_once(method, path, body, query)

    def _send_once(self, method: str, path: str, body: Object | None, query: dict[str, str]) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        serialized = self._client.param_serialize(
            method,
            urllib.parse.quote(path),
            query_params=list(query.items()),
            header_params={"Accept": "application/json, */*", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            timeout = _CONNECT_SECONDS, _READ_SECONDS
            response = self._client.call_api(*serialized[:3], body, _request_timeout=timeout).response
            if response.status < 300:
                return response
            text = response.data.decode(errors="replace")
        except Exception as error:  # the client has its own for TLS, beside those of urllib3
            raise self._unreachable(error) from None
        raise self._refusal(response.status, text)

    def _unreachable(self, error: Exception) -> Unreachable:
        reason = re.sub(r"^.*(\[Errno -?\d+\]|\[SSL: \w+\]) ", "", " ".join(str(error).split()))
        return Unreachable(f"cannot reach the cluster at {self._host}: {reason}. Check that it runs, and the context")

    def _refusal(self, status: int, text: str) -> Error:
        try:
            answer = json.loads(text)
            message, about = " ".join(answer["message"].split()), answer.get("details") or {}
        except (ValueError, KeyError, TypeError):
            message, about = " ".join(text.split())[:200], {}
        if status == 401 or (status == 403 and "system:anonymous" in message):  # a credential plugin has failed
            return Refused(
                status, f"{self._host} does not accept your credentials. Log in again, or renew the kubeconfig"
            )
        if status == 403 and " cannot " in message:
            return Refused(status, f"{message}. Ask for the role `edit` there, or choose another namespace with -n")
        if status == 404 and about.get("kind") == "namespaces":
            return Error(f"there is no namespace {about.get('name')}. Create it, or choose another with -n")
        if status == 404 and not about.get("name"):
            return Error(f"the cluster at {self._host} has no DDPJob resource. Install the ddpjob chart there")
        if status == 429 or status >= 500:
            return Unreachable(f"the cluster at {self._host} answers {status}: {message}. Try again")
        return InvalidJob(message) if status == 422 else Refused(status, message)


def patiently(ask: Callable[[], Answer]) -> Answer:
    """Someone who follows a job for hours should not lose it to a short outage."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return ask()
        except Unreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(2)


def _load(
    configuration: Configuration, kubeconfig: str | os.PathLike[str] | None, context: str | None
) -> tuple[str | None, str]:
    """Returns the context, and its namespace."""
    named = os.fspath(kubeconfig or os.environ.get("KUBECONFIG") or "")
    paths = [Path(path).expanduser() for path in (named or "~/.kube/config").split(os.pathsep) if path]
    try:
        files = [path for path in paths if path.is_file() and path.stat().st_size]
        if not files and not named and not context and _POD_NAMESPACE.exists():
            config.load_incluster_config(configuration)
            return None, _POD_NAMESPACE.read_text().strip()
        if not files:
            raise Error(
                f"there is no kubeconfig at {' or '.join(map(str, paths))}. Set KUBECONFIG, or give --kubeconfig"
            )
        # To kubectl the first file's context counts, and to the Python client the last one's.
        current = (yaml.safe_load(file.read_bytes()).get("current-context") for file in files)
        merged = KubeConfigMerger(os.pathsep.join(map(str, files)))
        known = [each["name"] for each in merged.config["contexts"].value]
        if (context := context or next(filter(None, current), None)) not in known:
            problem = f"no context {context!r}" if context else "no current context"
            raise Error(f"the kubeconfig has {problem}. Give --context with one of: {', '.join(known) or 'none'}")
        # An OIDC refresh token is good for one use, so the next one must be saved.
        loader = KubeConfigLoader(merged.config, context, config_base_path=None, config_persister=merged.save_changes)
        loader.load_and_set(configuration)
        return context, str(loader.current_context["context"].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise Error(f"cannot use the kubeconfig {paths[0]}: {reason}. Check it with `kubectl config view`") from None
