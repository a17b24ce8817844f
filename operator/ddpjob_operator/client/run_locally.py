"""`ddpjob run`: from the command line to a job, and from its status to what the user reads."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ddpjob.protocol import METRICS_PORT
from ddpjob_operator.lifecycle.situation import Event
from ddpjob_operator.local import machine
from ddpjob_operator.local.machine import CannotRun
from ddpjob_operator.local.runner import LocalJob
from ddpjob_operator.spec.documents import MAX_BYTES, InvalidJob
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.manifest import parse_spec, read_manifest
from ddpjob_operator.spec.status import JobStatus

_BAD_INPUT = 2
# The trainer image names its example here, so that options alone, or nothing, can follow `docker run IMAGE`.
_DEFAULT_MODULE_VARIABLE = "DDPJOB_DEFAULT_MODULE"


@dataclass(frozen=True)
class Request:
    target: str | None
    is_module: bool
    arguments: list[str]
    # Fields of the spec that options have set.
    sizes: dict[str, int]
    output_dir: Path | None
    metrics_host: str
    metrics_port: int | None


def run(request: Request) -> int:
    try:
        name, spec = _job_of(request)
        machine.check(spec)
        first_port = METRICS_PORT if request.metrics_port is None else request.metrics_port
        ports = machine.metrics_ports(request.metrics_host, first_port, spec.nodes, request.metrics_port is not None)
        new_folder = Path("ddpjob-runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
        output_dir = (request.output_dir or Path(spec.checkpoint.path or new_folder)).expanduser().resolve()
        job = LocalJob(name, spec, output_dir, request.metrics_host, ports, _show_event)
        with machine.claim_output(output_dir):
            _introduce(name, spec, output_dir, [f"http://{request.metrics_host}:{port}/metrics" for port in ports])
            stop_signal = asyncio.run(_run_until_stopped(job))
    except (InvalidJob, CannotRun) as error:
        for line in str(error).splitlines():
            _say(f"error: {line}")
        return _BAD_INPUT
    _conclude(job.status)
    if job.status.is_final:
        return int(job.status.phase == "Failed")
    return 128 + stop_signal


def _job_of(request: Request) -> tuple[str, JobSpec]:
    target, is_module = request.target, request.is_module
    if target is None:
        target, is_module = os.environ.get(_DEFAULT_MODULE_VARIABLE), True
    if not target:
        raise CannotRun("nothing to run. Give a script, a manifest, or -m MODULE")
    if not is_module and (target == "-" or Path(target).suffix.lower() in (".yaml", ".yml", ".json")):
        return _job_of_manifest(target, request)
    raw: dict[str, Any] = {"module" if is_module else "script": target, "args": request.arguments, **request.sizes}
    spec = parse_spec(raw)
    if "gpusPerNode" not in raw and (gpus := len(machine.visible_gpus())):
        if gpus >= spec.nodes * spec.workers:
            spec = parse_spec({**raw, "gpusPerNode": spec.workers})
        else:
            _say(f"training on CPUs: this machine has {gpus} GPU(s), for {spec.nodes * spec.workers} workers")
    stem = target.rpartition(".")[2] if is_module else Path(target).stem
    return re.sub(r"[^a-z0-9]+", "-", stem.lower())[:40].strip("-") or "job", spec


def _job_of_manifest(target: str, request: Request) -> tuple[str, JobSpec]:
    if request.arguments:
        raise CannotRun(
            f"{request.arguments[0]!r} follows the manifest. Options go before it, and arguments in spec.args"
        )
    try:
        with sys.stdin.buffer if target == "-" else Path(target).open("rb") as file:
            manifest = read_manifest(file.read(MAX_BYTES + 1), "standard input" if target == "-" else target)
    except OSError as error:
        raise CannotRun(f"cannot read {target}: {error.strerror}") from None
    spec = parse_spec({**manifest.raw_spec, **request.sizes})
    if spec.suspend:
        raise CannotRun("the manifest has `suspend: true`, so there is nothing to run. Remove that")
    for_cluster = {
        "image": spec.image,
        "code": spec.code,
        "resources": spec.resources,
        "podTemplate": spec.pod_template,
        "scheduling": spec.scheduling.queue or spec.scheduling.gang,
        "ttlSecondsAfterFinished": spec.ttl_seconds_after_finished is not None,
        "checkpoint.claimName": spec.checkpoint.claim_name,
    }
    if unused := [field for field, value in for_cluster.items() if value]:
        _say(f"used only on a cluster: {', '.join(unused)}")
    return manifest.name, spec


async def _run_until_stopped(job: LocalJob) -> int:
    """Returns the signal that stopped the job, if one did."""
    running = asyncio.create_task(job.run())
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            running.cancel()
        elif len(received) == 1:
            if number == signal.SIGINT:
                _say("stopping. Press Ctrl-C again to stop at once, without saving")
            job.change(suspend=True)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    return received[0] if received else 0


def _introduce(name: str, spec: JobSpec, output_dir: Path, metrics_urls: list[str]) -> None:
    devices = f"{spec.gpus_per_node} GPU(s) each" if spec.gpus_per_node else "CPUs"
    _say(f"{name}: {spec.nodes} node(s) x {spec.workers} worker(s) on {devices}")
    resumes = any((output_dir / "checkpoints").glob("step-*"))
    _say(f"output in {output_dir}{', resuming from the checkpoints there' if resumes else ''}")
    _say(f"metrics at {' '.join(metrics_urls)}")


def _show_event(event: Event) -> None:
    if event.reason != "Suspended":
        _say(f"{event.reason}: {event.message}" if event.warning else event.message)


def _conclude(status: JobStatus) -> None:
    step = f" at step {status.progress.step}" if status.progress else ""
    _say(f"{status.phase if status.is_final else 'Stopped'}{step}, after {status.restarts} restart(s)")
    if status.last_checkpoint is not None:
        _say(f"last checkpoint: {status.last_checkpoint.path}")
    for condition in status.conditions:
        if condition.reason == "CheckpointFailed":
            _say(f"warning: {condition.message}")
    if not status.is_final:
        _say(f"to resume, run the same command with --output-dir {status.output_path}")


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not get in the way of the save
        os.write(2, f"ddpjob: {message}\n".encode(errors="replace"))
