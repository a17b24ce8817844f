"""How soon `ddpjob ui` lists a cluster's 1,000 jobs, beside `kubectl get`. They are suspended. Needs `make cluster`."""

import sys
import time
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from comparing import parser_for, print_head, print_row, spread
from page import JOBS, print_time, seconds_to_show, shows_all_jobs
from support.cluster import ENVIRONMENT, client, kubectl
from support.manifests import manifest
from support.page import chromium
from support.waiting import wait_for


def seconds_of_kubectl(namespace: str) -> float:
    started = time.monotonic()
    kubectl("-n", namespace, "get", "ddpjobs", "-o", "wide")
    return time.monotonic() - started


def main() -> None:
    repeats = range(parser_for(__doc__, repeats=3, words=()).parse_args().repeats)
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
    main()
