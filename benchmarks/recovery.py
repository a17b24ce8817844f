"""From a fault to the next finished step on kind: ddpjob beside an Indexed Job with torchrun. Needs `make cluster`."""

import argparse
import contextlib
import importlib.metadata
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import VOLUME, ClusterJob, command, config_map, get, kubectl
from support.waiting import wait_for

PATIENCE_SECONDS = 60
HANG_TIMEOUT_SECONDS = 5
SCRIPT = Path(__file__).with_name("torchrun_trainee.py")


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
        for version, kind, spec in (("v1", "Service", service), ("batch/v1", "Job", job)):
            kubectl(
                "create",
                "-f",
                "-",
                given={"apiVersion": version, "kind": kind, "metadata": {"name": self.name}, "spec": spec},
            )

    def pods(self) -> list[dict]:
        pods = get("pods", "-l", f"benchmark={self.name}")["items"]
        return sorted(
            (pod for pod in pods if "deletionTimestamp" not in pod["metadata"]), key=lambda pod: pod["metadata"]["name"]
        )

    def describe(self) -> str:
        return kubectl("logs", "-l", f"benchmark={self.name}")


@contextlib.contextmanager
def running(system: str) -> Iterator[ClusterJob]:
    if system in ("static", "c10d"):
        job: ClusterJob = IndexedJob(system)
    else:
        job = ClusterJob.trainee(
            "recovery",
            *("--epochs", 10**6, "--pace", 0.01),
            minNodes=1 if system == "elastic" else 2,
            env=[{"name": "OMP_NUM_THREADS", "value": "1"}],
            failurePolicy={"hangTimeoutSeconds": HANG_TIMEOUT_SECONDS},
        )
    try:
        job.trains(workers=2, seconds=180)
        time.sleep(3)  # a steady state
        yield job
    finally:
        kubectl("delete", "ddpjob,job,service", job.name, "--ignore-not-found")
        kubectl("delete", "pods", "-l", f"benchmark={job.name}", "--grace-period=1")
        wait_for(lambda: not get("pods", "-l", f"ddpjob.dev/job={job.name}")["items"], "the pods to go", interval=0.5)


Fault = Callable[[ClusterJob, contextlib.ExitStack], float]


def signal_worker(name: str) -> Fault:
    def fault(job: ClusterJob, _: contextlib.ExitStack) -> float:
        # With c10d, rank 1 is in the pod with the higher address.
        pods = job.pods()
        if getattr(job, "rendezvous", None) == "c10d":
            pods.sort(key=lambda pod: pod["status"]["podIP"])
        # The clock is read in the pod, so that the time of `kubectl exec` counts for nobody.
        script = f"date +%s.%N; kill -{name} {job.steps(1)[-1].pid}"
        return float(kubectl("exec", pods[1]["metadata"]["name"], "--", "sh", "-c", script))

    return fault


def delete_pod_0(job: ClusterJob, _: contextlib.ExitStack) -> float:
    name, now = job.pod_names()[0], time.time()
    kubectl("delete", "pod", name, "--wait=false")
    return now


def pause_node(job: ClusterJob, afterwards: contextlib.ExitStack) -> float:
    node, now = job.pods()[0]["spec"]["nodeName"], time.time()
    command("docker", "pause", node)
    afterwards.callback(command, "docker", "unpause", node)
    return now


def trial(system: str, fault: Fault) -> tuple[float, float] | None:
    """Seconds to the next step, and seconds of steps that are repeated. None if there is no next step."""
    with running(system) as job, contextlib.ExitStack() as afterwards:
        attempt = job.steps()[-1].attempt
        at = fault(job, afterwards)
        while time.time() < at + PATIENCE_SECONDS:
            time.sleep(1)  # seldom, so as to leave the cores to the recovery
            steps = job.steps()
            if first := next((each for each in steps if each.attempt > attempt), None):
                before = [each for each in steps if each.attempt == attempt]
                kept = [each for each in before if each.step < first.step] or before[:1]
                return first.time - at, before[-1].time - kept[-1].time
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a word of the faults to measure")
    options = parser.parse_args()
    everyone = ("ddpjob", "static", "c10d")
    plan: dict[str, tuple[Fault, tuple[str, ...]]] = {
        "Worker killed": (signal_worker("KILL"), everyone),
        "Pod 0 deleted": (delete_pod_0, (*everyone, "elastic")),
        "Worker frozen": (signal_worker("STOP"), everyone),
        "Node paused": (pause_node, ("ddpjob",)),
    }
    print("| Fault | System | Next step, median (range) | Against ddpjob | Steps repeated, most |\n" + "|---" * 5 + "|")
    for name, (fault, systems) in plan.items():
        ours = 0.0
        for system in systems if options.only in name else ():
            results: list[tuple[float, float]] = []
            while len(results) < options.repeats and (result := trial(system, fault)):
                results.append(result)
            if len(results) < options.repeats:
                earlier = "".join(f"{seconds:.1f} s, then " for seconds, _ in results)
                print(f"| {name} | {system} | {earlier}none in {PATIENCE_SECONDS} s | | |", flush=True)
                continue
            times = [seconds for seconds, _ in results]
            median = statistics.median(times)
            ours = ours or median
            print(
                f"| {name} | {system} | {median:.2f} s ({min(times):.2f} to {max(times):.2f}) | {median / ours:.1f} "
                f"| {max(repeated for _, repeated in results):.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
