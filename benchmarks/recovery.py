"""From a fault to the next finished step on kind: ddpjob beside an Indexed Job with torchrun. Needs `make cluster`."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from kind_jobs import training
from support.cluster import ClusterJob, client, command, kubectl

PATIENCE_SECONDS = 60
CROWDED = "No fault, on crowded cores, with a spare"
LOOPS_PER_CORE = 4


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


def force_delete_pod_0(job: ClusterJob, _: contextlib.ExitStack) -> float:
    """The request of `kubectl delete --force`, without the time that kubectl takes to start."""
    connection, name = client().connection, job.pod_names()[0]
    now = time.time()
    connection.request("DELETE", f"{connection.core}/pods/{name}", gracePeriodSeconds="0")
    return now


def pause_node(job: ClusterJob, afterwards: contextlib.ExitStack) -> float:
    """kind has two workers, so a spare shares one with a rank. This pauses the other."""
    machines = [pod["spec"]["nodeName"] for pod in job.pods()]
    node, now = next(each for each in machines if each not in machines[2:]), time.time()
    command("docker", "pause", node)
    afterwards.callback(command, "docker", "unpause", node)
    return now


def trial(system: str, fault: Fault) -> tuple[float, float] | None:
    """Seconds to the next step, and seconds of steps that are repeated. None if there is no next step."""
    with training(system) as (job, _), contextlib.ExitStack() as afterwards:
        time.sleep(3)  # a steady state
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


def count_false_alarms(seconds: float) -> str:
    """Beside busy loops. The spare is deleted now and then, so that new ones are checked on those cores too."""
    loops = LOOPS_PER_CORE * len(os.sched_getaffinity(0))
    with training("spare") as (job, _), contextlib.ExitStack() as afterwards:
        job.patch(failurePolicy={"hangTimeoutSeconds": 600})
        for _ in range(loops):
            loop = afterwards.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            afterwards.callback(loop.kill)
        first_step, end, deleted = job.steps()[-1].step, time.time() + seconds, 0
        while time.time() < end:
            if any(spare["ready"] for spare in job.status["spares"]):
                kubectl("delete", "pod", job.status["spares"][0]["pod"], "--wait=false")
                deleted += 1
            time.sleep(min(30.0, max(0.0, end - time.time())))
        status, steps = job.status, job.steps()[-1].step - first_step
    return (
        f"{CROWDED}: {seconds:.0f} s beside {loops} busy loops, {steps} steps and {status['checkRounds'] - 1} round(s) of checks. "
        f"False alarms: {status['attempt'] - 1} restart(s), {status['podsNamed'] - 3 - deleted} replaced pod(s), "
        f"{len(status.get('failedChecks', []))} failed check(s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="words of the rows to measure, such as 'spare'")
    parser.add_argument("--crowded-seconds", type=float, default=600, help="of the run with no fault. 0 leaves it out")
    options = parser.parse_args()
    everyone = ("ddpjob", "static", "c10d")
    plan: dict[str, tuple[Fault, tuple[str, ...]]] = {
        "Worker killed": (signal_worker("KILL"), everyone),
        "Pod 0 deleted": (delete_pod_0, (*everyone, "elastic")),
        "Worker frozen": (signal_worker("STOP"), everyone),
        "Node paused": (pause_node, ("ddpjob",)),
        "Pod force-deleted": (force_delete_pod_0, ("ddpjob",)),
        "Pod force-deleted, with a spare": (force_delete_pod_0, ("spare",)),
        "Node paused, with a spare": (pause_node, ("spare",)),
    }
    print("| Fault | System | Next step, median (range) | Against ddpjob | Steps repeated, most |\n" + "|---" * 5 + "|")
    for name, (fault, systems) in plan.items():
        ours = 0.0
        for system in systems if options.only.lower() in name.lower() else ():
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
    if options.crowded_seconds and options.only.lower() in CROWDED.lower():
        print(f"\n{count_false_alarms(options.crowded_seconds)}")


if __name__ == "__main__":
    main()
