"""How soon `ddpjob ui` lists a cluster's 1,000 suspended jobs, and what an open page costs a job's pod. Needs `make cluster`."""

import sys
import time
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from comparing import parser_for, print_head, print_row, spread
from kind_jobs import training
from page import JOBS, print_time, seconds_to_show, shows_all_jobs
from support.cluster import ENVIRONMENT, client, kubectl
from support.manifests import manifest
from support.page import chromium, drawn, opened, serving
from support.waiting import wait_for

OPEN_SECONDS = 30


def seconds_of_kubectl(namespace: str) -> float:
    started = time.monotonic()
    kubectl("-n", namespace, "get", "ddpjobs", "-o", "wide")
    return time.monotonic() - started


def cost_in_the_pod() -> None:
    """The page reads the curves through a process in rank 0's container. Its CPU time is all that the job can lose."""
    with (
        training("ddpjob") as (job, _),
        chromium() as browser,
        serving(env=ENVIRONMENT) as url,
        opened(browser, url) as page,
    ):
        page.get_by_role("link", name=job.name).click()
        drawn(page, "loss")

        def cpu_seconds() -> float:
            done = client().exec(
                job.name, ["sh", "-c", "cat $(dirname $(grep -l 'STREAM[S]' /proc/*/cmdline))/schedstat"]
            )
            return int(done.stdout.split()[0]) / 1e9

        before = cpu_seconds()
        page.wait_for_timeout(1000 * OPEN_SECONDS)
        print(f"\nAn open page takes {(cpu_seconds() - before) / OPEN_SECONDS:.3%} of one core in rank 0's pod")


def many_jobs(repeats: range) -> None:
    kubectl("create", "namespace", namespace := f"listed-{uuid.uuid4().hex[:6]}")
    try:
        items = [manifest({"script": "a.py", "suspend": True}, f"job-{index}") for index in range(JOBS)]
        kubectl("-n", namespace, "create", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": items})
        wait_for(lambda: all(job.is_current for job in client(namespace).list()), "their status", JOBS, interval=5)
        with chromium() as browser:
            ours = [
                seconds_to_show(browser, ["-n", namespace], "/", shows_all_jobs, env=ENVIRONMENT)[0] for _ in repeats
            ]
        print_head(f"{JOBS:,} jobs", "Seconds", "Target")
        print_time("ddpjob ui", ours)
        print_row("kubectl get -o wide", spread([seconds_of_kubectl(namespace) for _ in repeats], ".2f"), "")
    finally:
        kubectl("delete", "namespace", namespace, "--timeout=600s")


if __name__ == "__main__":
    options = parser_for(__doc__, repeats=3, words=()).parse_args()
    cost_in_the_pod()
    many_jobs(range(options.repeats))
