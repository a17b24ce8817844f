"""`ddpjob doctor`: checks this machine or a cluster by running `ddpjob.doctor` as a job, which it then deletes."""

import importlib.metadata
import tempfile
from pathlib import Path

import click

from ddpjob_operator.client.base import BaseClient
from ddpjob_operator.client.command import passing_job
from ddpjob_operator.client.command.options import connect
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.client.request import JobOptions
from ddpjob_operator.errors import Error
from ddpjob_operator.local import machine

_SECONDS = 600
# Should this command be killed, its job still goes.
_EXPIRES = {"ttlSecondsAfterFinished": _SECONDS}
_PROGRAM = {"module": "ddpjob.doctor", "activeDeadlineSeconds": _SECONDS, "failurePolicy": {"maxRestarts": 0}}


def on_cluster(options: JobOptions) -> int:
    return _examine(connect(), {**options, "spec": _EXPIRES})


def in_full(options: JobOptions) -> int:
    """Standard output is the report, and what happens meanwhile goes to standard error."""
    from ddpjob_operator.client.command import drilling

    if (nodes := options.get("nodes")) is not None and nodes < 2:
        raise Error("--full deletes one pod and reads the times from another, so it needs --nodes 2 or more")
    client, options = connect(), {**options, "nodes": nodes or 2, "spec": _EXPIRES}
    kubernetes = client.connection.request("GET", "/version")["gitVersion"]
    size = f"{options['nodes']} nodes with {options.get('gpus_per_node') or 0} GPU(s) each"
    click.echo(f"ddpjob {importlib.metadata.version('ddpjob')} on Kubernetes {kubernetes}, {size}")
    if _examine(client, options):
        return 1
    verdicts = drilling.drill(client, options)
    for verdict in verdicts:
        click.echo(verdict)
    has_passed = all(verdict.has_passed for verdict in verdicts)
    say(
        "the faults did not change the result"
        if has_passed
        else "error: the drill has failed. Please send us its report"
    )
    return int(not has_passed)


def here(options: JobOptions, folder: Path) -> int:
    from ddpjob_operator.client.on_this_machine import LocalClient

    if options.get("gpus_per_node") is None:
        options["gpus_per_node"] = len(machine.visible_gpus()) // max(options.get("nodes") or 1, 1)
    try:
        output = tempfile.TemporaryDirectory(prefix=".ddpjob-doctor-", dir=folder)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}. Choose another --output-dir") from None
    with output:
        return _examine(LocalClient(), {**options, "output_path": output.name})


def _examine(client: BaseClient, options: JobOptions) -> int:
    if (
        not options.get("gpus_per_node")
        and options.get("workers_per_node") is None
        and (options.get("nodes") or 1) == 1
    ):
        options["workers_per_node"] = 2  # so that there is something to reduce
    with passing_job.started(client, _PROGRAM, options) as name:
        lines = list(client.logs(name, follow=True))
        status = client.wait(name).status
    for line in sorted(lines, key=lambda line: (len(line.source), line.source)):
        if line.source != "job":
            click.echo(line)
    warnings = sum(line.text.startswith("warning") for line in lines)
    say(f"all checks passed, with {warnings} warning(s)" if status.phase == "Succeeded" else f"error: {status.message}")
    return int(status.phase != "Succeeded")
