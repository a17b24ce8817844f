"""How soon many jobs of 2 pods have their pods: ddpjob beside Kubernetes' own Job controller. Needs `make cluster`.

No scheduler serves the pods, so they never run. Both controllers may make 20 requests a second, with a burst of 30,
which is the Job controller's default. The jobs are created as fast as one kubectl can.
"""

import argparse
import json
import re
import sys
import time
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.cluster import SYSTEM, helm_upgrade, kubectl, leader, signal_container
from support.manifests import manifest
from support.waiting import wait_for

UNSERVED = {"schedulerName": "nobody"}
IDLE_SECONDS = 30


def job(system: str, name: str) -> dict:
    if system == "ddpjob":
        return manifest({"script": "a.py", "nodes": 2, "podTemplate": {"spec": UNSERVED}}, name)
    pod = {**UNSERVED, "restartPolicy": "Never", "containers": [{"name": "trainer", "image": "none"}]}
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def count(path: str) -> int:
    page = json.loads(kubectl("get", "--raw", f"{path}?limit=1"))
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def operator_writes() -> int:
    """By the API server's own count. Here nothing else writes jobs or pods."""
    rows = re.findall(r"^apiserver_request_total\{(.*)\} (\S+)", kubectl("get", "--raw", "/metrics"), re.MULTILINE)
    writes = re.compile(r'resource="(ddpjobs|pods)".*verb="(POST|PUT|PATCH|DELETE)"')
    return sum(int(float(value)) for labels, value in rows if writes.search(labels))


def operator_peak_mib() -> float:
    status = kubectl(*SYSTEM, "exec", leader()["metadata"]["name"], "--", "cat", "/proc/1/status")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(system: str, jobs: int) -> tuple[float, str]:
    namespace = f"many-{uuid.uuid4().hex[:6]}"
    kubectl("create", "namespace", namespace)
    kubectl("-n", namespace, "wait", "--for=create", "serviceaccount/default")
    pods = f"/api/v1/namespaces/{namespace}/pods"
    try:
        started = time.monotonic()
        items = [job(system, f"job-{index}") for index in range(jobs)]
        kubectl("-n", namespace, "create", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": items})
        wait_for(lambda: count(pods) >= 2 * jobs, "the pods", seconds=jobs, interval=0.5)
        seconds = time.monotonic() - started
        if system != "ddpjob" or jobs < 1000:
            return seconds, ""
        # Idle once every job has recorded its pods.
        seen = ("-n", namespace, "get", "ddpjobs", "-o", "jsonpath={.items[*].status.pods[*].seen}")
        wait_for(lambda: "false" not in kubectl(*seen), "the last statuses", seconds=jobs, interval=10)
        before = operator_writes()
        time.sleep(IDLE_SECONDS)
        return (
            seconds,
            f"{operator_peak_mib():.0f} MiB at most, {operator_writes() - before} writes in {IDLE_SECONDS} s idle",
        )
    finally:
        group = "ddpjob.dev/v1/namespaces/{}/ddpjobs" if system == "ddpjob" else "batch/v1/namespaces/{}/jobs"
        kubectl("delete", "--raw", f"/apis/{group.format(namespace)}?propagationPolicy=Background")
        kubectl("delete", "--raw", pods)
        kubectl("delete", "namespace", namespace, "--wait=false")


def takeover_seconds() -> float:
    frozen, started = leader(), time.monotonic()
    signal_container(frozen, "STOP")
    wait_for(lambda: leader()["metadata"]["name"] != frozen["metadata"]["name"], "the standby", interval=0.2)
    seconds = time.monotonic() - started
    signal_container(frozen, "CONT")
    return seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    helm_upgrade("operator.requestsPerSecond=20", "operator.burst=30")
    try:
        print(f"The standby leads {takeover_seconds():.1f} s after the leader froze.\n")
        print("| Jobs | ddpjob | Job controller | Ratio | The operator |\n" + "|---" * 5 + "|")
        for jobs in (100, 1000):
            (ours, notes), (theirs, _) = measure("ddpjob", jobs), measure("Job", jobs)
            print(f"| {jobs} | {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f} | {notes} |", flush=True)
    finally:
        helm_upgrade()


if __name__ == "__main__":
    main()
