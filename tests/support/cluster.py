"""Drives the kind cluster with kubectl, as a user would."""

import contextlib
import functools
import json
import os
import subprocess

from ddpjob_operator import Client
from support.local import ROOT
from support.manifests import manifest
from support.trainee import TRAINEE, Trainee
from support.waiting import wait_for

VOLUME = ROOT / ".cluster/volume"
ENVIRONMENT = {**os.environ, "KUBECONFIG": str(ROOT / ".cluster/kubeconfig")}
WORKERS = ("ddpjob-worker", "ddpjob-worker2")
SYSTEM = ("-n", "ddpjob-system")
CLAIM = {"claimName": "ddpjob-checkpoints"}


def attempt_command(*command, given=None):
    text = given if given is None or isinstance(given, str) else json.dumps(given)
    return subprocess.run(
        list(map(str, command)), input=text, capture_output=True, text=True, env=ENVIRONMENT, cwd=ROOT
    )


def command(*words, given=None):
    done = attempt_command(*words, given=given)
    assert done.returncode == 0, f"{words}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def kubectl(*arguments, given=None):
    return command("kubectl", *arguments, given=given)


def refusal(*arguments, given=None):
    done = attempt_command("kubectl", *arguments, given=given)
    assert done.returncode != 0, done.stdout
    return done.stderr


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))


@functools.cache
def client(namespace="default"):
    """For what is asked again and again: each kubectl costs a tenth of a second of the cluster's CPU."""
    return Client(namespace, kubeconfig=ENVIRONMENT["KUBECONFIG"])


def prometheus(query, endpoint="query"):
    path = f"/api/v1/namespaces/ddpjob-system/services/prometheus:web/proxy/api/v1/{endpoint}"
    return client().connection.request("GET", path, query=query)["data"]["result"]


def metrics_of(pod):
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}:9464/proxy/metrics"
    return kubectl("get", "--raw", path)


def config_map(name, *scripts):
    data = {script.name: script.read_text() for script in scripts}
    kubectl(
        "apply", "-f", "-", given={"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
    )
    return {"configMap": name}


def helm_upgrade(*settings, chart="charts/ddpjob"):
    options = [word for setting in settings for word in ("--set", setting)]
    command("helm", "upgrade", "--install", "ddpjob", chart, *SYSTEM, "--values", "dev/values.yaml", *options)
    kubectl(*SYSTEM, "rollout", "status", "deployment/ddpjob-operator", "--timeout=120s")


def leader():
    """The operator's pod that agents reach, once there is just one."""

    def labelled():
        connection = client("ddpjob-system").connection
        lease = connection.request(
            "GET", "/apis/coordination.k8s.io/v1/namespaces/ddpjob-system/leases/ddpjob-operator"
        )
        holder = lease["spec"].get("holderIdentity")
        pods = list(connection.items(f"{connection.core}/pods", labelSelector="ddpjob.dev/leader"))
        is_settled = [pod["metadata"]["name"] for pod in pods] == [holder]
        containers = pods[0]["status"].get("containerStatuses", []) if is_settled else []
        return pods[0] if any("running" in each["state"] for each in containers) else None

    return wait_for(labelled, "a leader", interval=0.3)


def signal_container(pod, name):
    """From its node, since PID 1 cannot be killed or stopped from inside."""
    metadata = pod["metadata"]
    connection = client(metadata["namespace"]).connection

    def container_id():  # an agent may join, and even train, before the kubelet reports its container
        status = connection.request("GET", f"{connection.core}/pods/{metadata['name']}")["status"]
        return status.get("containerStatuses", [{}])[0].get("containerID")

    container = wait_for(container_id, f"the container of {metadata['name']}", interval=0.1).partition("://")[2]
    command("docker", "exec", pod["spec"]["nodeName"], "ctr", "-n", "k8s.io", "tasks", "kill", "-s", name, container)


@contextlib.contextmanager
def paused(node):
    command("docker", "pause", node)
    try:
        yield
    finally:
        command("docker", "unpause", node)
        kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")


class ClusterJob(Trainee):
    def __init__(self, name, namespace="default"):
        self.name, self.scope = name, ("-n", namespace)
        self._client, self._output = client(namespace), None

    @classmethod
    def apply(cls, name, namespace="default", **spec):
        kubectl("apply", "-n", namespace, "-f", "-", given=manifest(spec, name))
        return cls(name, namespace)

    @classmethod
    def trainee(cls, name, *arguments, **spec):
        spec = {"nodes": 2, **spec, "checkpoint": {**CLAIM, **spec.get("checkpoint", {})}}
        code = config_map("trainee", TRAINEE)
        return cls.apply(name, script=TRAINEE.name, code=code, args=list(map(str, arguments)), **spec)

    @property
    def status(self):
        return self._client.get(self.name).manifest.get("status", {})

    @property
    def output(self):
        self._output = self._output or VOLUME / self.wait(lambda status: status.get("outputPath"))["outputPath"]
        return self._output

    def hurry(self):
        # The folder belongs to the pods' user.
        command("docker", "exec", "ddpjob-control-plane", "touch", f"/ddpjob-volume/{self.output.name}/hurry")

    def pods(self):
        """Those that are not being deleted, by rank, and then the spares."""
        connection = self._client.connection
        pods = connection.items(f"{connection.core}/pods", labelSelector=f"ddpjob.dev/job={self.name}")
        staying = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        staying.sort(key=lambda pod: int(pod["metadata"]["labels"]["ddpjob.dev/index"]))
        places = {record["name"]: place for place, record in enumerate(self.status.get("pods", []))}
        return sorted(staying, key=lambda pod: places.get(pod["metadata"]["name"], len(places)))

    def pod_names(self):
        return [pod["metadata"]["name"] for pod in self.pods()]

    def logs(self):
        return attempt_command(
            "kubectl", *self.scope, "logs", "-l", f"ddpjob.dev/job={self.name}", "--tail", 200
        ).stdout

    def event_reasons(self):
        uid = get(*self.scope, "ddpjob", self.name)["metadata"]["uid"]
        return [event["reason"] for event in get("events", "--field-selector", f"involvedObject.uid={uid}")["items"]]

    def describe(self):
        operator = attempt_command("kubectl", *SYSTEM, "logs", "-l", "ddpjob.dev/leader", "--tail", 30).stdout
        return f"{self.status}\n{kubectl('get', 'pods', '-o', 'wide')}\n{self.logs()[-4000:]}\n{operator}"

    def wait(self, holds, seconds=120):
        def check():
            status = self.status
            return status if status and holds(status) else None

        return wait_for(check, lambda: f"the status of {self.name}\n{self.describe()}", seconds, interval=0.3)

    def waits_for(self, reason):
        """Returns the message."""
        status = self.wait(lambda status: status["reason"] == reason)
        assert (status["phase"], status["conditions"][0]["reason"]) == ("Pending", reason)
        return status["message"]

    def ends(self, phase):
        status = self.wait(lambda status: status["phase"] in ("Succeeded", "Failed"), seconds=180)
        assert status["phase"] == phase, self.describe()
        return status

    def patch(self, **spec):
        kubectl(*self.scope, "patch", "ddpjob", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def signal_worker(self, rank, name):
        attempt = self.steps()[-1].attempt
        pid = wait_for(lambda: [each.pid for each in self.steps(rank) if each.attempt == attempt], "the worker")[-1]
        kubectl("exec", self.pod_names()[rank], "--", "sh", "-c", f"kill -{name} {pid}")

    def evict(self, index):
        name = self.pod_names()[index]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        kubectl("create", "--raw", f"/api/v1/namespaces/default/pods/{name}/eviction", "-f", "-", given=eviction)
