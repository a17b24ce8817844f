"""Starts and manages DDPJobs from Python, on a cluster with `Client` or on this machine with `LocalClient`.

This package also holds the Kubernetes operator and the `ddpjob` command. It never imports torch: the code that runs
inside a job is in the package `ddpjob`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ddpjob_operator.errors import Error, InvalidJob, JobNotFound

if TYPE_CHECKING:
    from ddpjob_operator.client.job import Job, JobFailed, Result
    from ddpjob_operator.client.log_lines import LogLine
    from ddpjob_operator.client.on_cluster import Client
    from ddpjob_operator.client.on_this_machine import LocalClient

__all__ = ["Client", "Error", "InvalidJob", "Job", "JobFailed", "JobNotFound", "LocalClient", "LogLine", "Result"]

# Imported on first use, so that `ddpjob --help` answers at once.
_HOMES = {
    "Client": "on_cluster",
    "LocalClient": "on_this_machine",
    "LogLine": "log_lines",
    **dict.fromkeys(("Job", "JobFailed", "Result"), "job"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpjob_operator' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ddpjob_operator.client.{_HOMES[name]}"), name)
