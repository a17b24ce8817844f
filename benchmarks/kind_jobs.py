"""The same small model in 2 pods on kind: as a DDPJob, or as an Indexed Job with torchrun."""

import contextlib
import importlib.metadata
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import CLAIM, VOLUME, ClusterJob, config_map, get, kubectl
from support.manifests import manifest
from support.trainee import TRAINEE
from support.waiting import wait_for

HANG_TIMEOUT_SECONDS = 5
SCRIPT = Path(__file__).parent / "trainees/torchrun_trainee.py"


class DDPJob(ClusterJob):
    def __init__(self, elastic: bool, spares: int) -> None:
        super().__init__(f"benchmark-{uuid.uuid4().hex[:6]}")
        spec = {
            "script": TRAINEE.name,
            "args": ["--epochs=1000000", "--pace=0.01"],
            "code": config_map("trainee", TRAINEE),
            "nodes": 2,
            "minNodes": 1 if elastic else 2,
            "spares": spares,
            "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
            "checkpoint": {**CLAIM, "path": self.name},
            "failurePolicy": {"hangTimeoutSeconds": HANG_TIMEOUT_SECONDS},
        }
        self.manifests, self._output = [manifest(spec, self.name)], VOLUME / self.name


class IndexedJob(ClusterJob):
    """The shape that other operators generate: a headless Service, and torchrun in every pod."""

    def __init__(self, rendezvous: str) -> None:
        super().__init__(f"torchrun-{uuid.uuid4().hex[:6]}")
        self.rendezvous, self._output = rendezvous, VOLUME / self.name
        master = f"{self.name}-0.{self.name}:29500"
        options = {
            "static": ["--node-rank=$(INDEX)"],
            "c10d": [
                "--rdzv-backend=c10d",
                "--rdzv-id=job",
                "--local-addr=$(ADDRESS)",
                "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,is_host=$$((INDEX == 0))",
            ],
        }[rendezvous]
        launch = [
            "torchrun",
            "--nnodes=2",
            "--max-restarts=100",
            "--monitor-interval=0.1",
            f"--rdzv-endpoint={master}",
            *options,
        ]
        shell = "exec " + " ".join([*launch, f"/code/{SCRIPT.name}", f"/volume/{self.name}"])
        fields = {
            "INDEX": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
            "ADDRESS": "status.podIP",
        }
        container = {
            "name": "trainer",
            "image": f"ddpjob-trainer:{importlib.metadata.version('ddpjob')}",
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", shell],
            "env": [
                *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
                {"name": "OMP_NUM_THREADS", "value": "1"},
                # Or restarted workers read their dead peers' addresses from the old store.
                {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},
            ],
            "volumeMounts": [{"name": "code", "mountPath": "/code"}, {"name": "volume", "mountPath": "/volume"}],
        }
        volumes = [
            {"name": "code", "configMap": {"name": config_map("torchrun-trainee", SCRIPT)["configMap"]}},
            {"name": "volume", "persistentVolumeClaim": {"claimName": "ddpjob-checkpoints"}},
        ]
        labels = {"benchmark": self.name}
        pod = {"subdomain": self.name, "restartPolicy": "OnFailure", "containers": [container], "volumes": volumes}
        job = {
            "completionMode": "Indexed",
            "completions": 2,
            "parallelism": 2,
            "backoffLimit": 100,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
        self.manifests = [
            {"apiVersion": version, "kind": kind, "metadata": {"name": self.name}, "spec": spec}
            for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job))
        ]

    def pods(self) -> list[dict]:
        pods = get("pods", "-l", f"benchmark={self.name}")["items"]
        return sorted(
            (pod for pod in pods if "deletionTimestamp" not in pod["metadata"]), key=lambda pod: pod["metadata"]["name"]
        )

    def describe(self) -> str:
        return kubectl("logs", "-l", f"benchmark={self.name}")


@contextlib.contextmanager
def training(system: str) -> Iterator[tuple[ClusterJob, float]]:
    """A job that makes steps, and when its one `kubectl apply` began. Its code was in a ConfigMap by then."""
    is_ours = system not in ("static", "c10d")
    job = DDPJob(elastic=system == "elastic", spares=int(system == "spare")) if is_ours else IndexedJob(system)
    try:
        applied_at = time.time()
        kubectl("apply", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": job.manifests})
        job.trains(workers=2, seconds=180)
        if system == "spare":
            job.ready_spare()
        yield job, applied_at
    finally:
        kubectl("delete", "ddpjob,job,service", job.name, "--ignore-not-found")
        kubectl("delete", "pods", "-l", f"benchmark={job.name}", "--grace-period=1")
        wait_for(lambda: not get("pods", "-l", f"ddpjob.dev/job={job.name}")["items"], "the pods to go", interval=0.5)
