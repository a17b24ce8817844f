"""`ddpjob run`: builds a job from the command line, runs it on this machine, and shows its progress and its result."""

import asyncio
import contextlib
import functools
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ddpjob.wire.protocol import METRICS_PORT
from ddpjob.wire.visits import POST_MORTEM_VARIABLE
from ddpjob_operator.client.command import summary
from ddpjob_operator.client.command.inputs import is_manifest, read_file
from ddpjob_operator.client.command.plain_view import PlainView
from ddpjob_operator.client.command.terminal import say, say_error
from ddpjob_operator.client.command.view import has_terminal, open_view
from ddpjob_operator.client.log_lines import lines_of
from ddpjob_operator.client.request import name_from, stem_of, with_field
from ddpjob_operator.errors import Error
from ddpjob_operator.lifecycle import storage_waits
from ddpjob_operator.lifecycle.situation import Event
from ddpjob_operator.local import claims, machine
from ddpjob_operator.local.runner import LocalJob
from ddpjob_operator.spec.job import API_VERSION, KIND, JobSpec
from ddpjob_operator.spec.manifest import parse_spec, read_manifest

_HOLD_SECONDS = 0.5
_SHOW_SECONDS = 0.2
_BAD_INPUT = 2
# The trainer image names its example here, so that options alone, or nothing, can follow `docker run IMAGE`.
_DEFAULT_MODULE_VARIABLE = "DDPJOB_DEFAULT_MODULE"


@dataclass(frozen=True)
class Request:
    target: str | None
    is_module: bool
    arguments: list[str]
    # Fields of the spec that options have set.
    fields: dict[tuple[str, ...], int | str]
    output_dir: str | None
    metrics_host: str
    metrics_port: int | None
    debugs: bool


def run(request: Request) -> int:
    try:
        name, spec = _job_of(request)
        machine.check(spec, Path.cwd())
        first_port = METRICS_PORT if request.metrics_port is None else request.metrics_port
        ports = claims.metrics_ports(request.metrics_host, first_port, spec.pods, request.metrics_port is not None)
        chosen = request.output_dir or spec.checkpoint.output_uri or spec.checkpoint.path
        output = claims.Output.at(chosen or claims.new_output(Path("ddpjob-runs"), name))
        manifest = _manifest_of(name, spec, request.debugs)
        with claims.claim_output(output) as lock:
            _introduce(name, spec, output, [f"http://{request.metrics_host}:{port}/metrics" for port in ports])
            with open_view(_HOLD_SECONDS) as view:
                # Without a terminal, the workers' output passes through untouched.
                read_output = functools.partial(_show_output, view) if has_terminal() else None
                show_event = functools.partial(_show_event, view)
                job = LocalJob(manifest, output, lock, request.metrics_host, ports, show_event, read_output, Path.cwd())
                stop_signal = asyncio.run(_run_until_stopped(job, view, output))
    except Error as error:
        say_error(error)
        return _BAD_INPUT
    for line in summary.conclusion(job.status):
        say(line)
    if job.status.is_final:
        return int(job.status.phase == "Failed")
    # A second `ddpjob run` is another job, which would go back again.
    has_gone_back = spec.checkpoint.from_step is not None and job.status.progress is not None
    ending = ", and without --from-step or checkpoint.fromStep" * has_gone_back
    say(f"to resume, run the same command with --output-dir {job.status.output_path}{ending}")
    return 128 + (stop_signal or signal.SIGTERM)


def _job_of(request: Request) -> tuple[str, JobSpec]:
    target, is_module = request.target, request.is_module
    if target is None:
        target, is_module = os.environ.get(_DEFAULT_MODULE_VARIABLE), True
    if not target:
        raise Error("nothing to run. Give a script, a manifest, or -m MODULE")
    if not is_module and is_manifest(target):
        return _job_of_manifest(target, request)
    raw: dict[str, Any] = _with_options(
        {"module" if is_module else "script": target, "args": request.arguments}, request
    )
    spec = parse_spec(raw)
    if "gpusPerNode" not in raw and (gpus := len(machine.visible_gpus())):
        if gpus >= spec.pods * spec.workers:
            spec = parse_spec({**raw, "gpusPerNode": spec.workers})
        else:
            say(f"training on CPUs: this machine has {gpus} GPU(s), for {spec.pods * spec.workers} workers")
    return name_from(stem_of(raw)), spec


def _job_of_manifest(target: str, request: Request) -> tuple[str, JobSpec]:
    if request.arguments:
        raise Error(f"{request.arguments[0]!r} follows the manifest. Options go before it, and arguments in spec.args")
    manifest = read_manifest(*read_file(target))
    spec = parse_spec(_with_options(manifest.raw_spec, request))
    if spec.suspend:
        raise Error("the manifest has `suspend: true`, so there is nothing to run. Remove that")
    for_cluster = {
        "image": spec.image,
        "code": spec.code,
        "resources": spec.resources,
        "podTemplate": spec.pod_template,
        "scheduling": spec.scheduling.queue or spec.scheduling.gang,
        "ttlSecondsAfterFinished": spec.ttl_seconds_after_finished is not None,
        "checkpoint.claimName": spec.checkpoint.claim_name,
        "checkpoint.secretName": spec.checkpoint.secret_name,
    }
    if unused := [field for field, value in for_cluster.items() if value]:
        say(f"used only on a cluster: {', '.join(unused)}")
    return manifest.name, spec


def _manifest_of(name: str, spec: JobSpec, debugs: bool) -> dict[str, Any]:
    raw = spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if debugs and spec.entry == "command":
        raise Error("--debug cannot see a command's exceptions. Give the job a script or a module, or use breakpoint()")
    if debugs:
        raw["env"] = [*(raw.get("env") or ()), {"name": POST_MORTEM_VARIABLE, "value": "1"}]
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": raw}


def _with_options(spec: dict[str, Any], request: Request) -> dict[str, Any]:
    for path, value in request.fields.items():
        spec = with_field(spec, path, value)
    return spec


async def _run_until_stopped(job: LocalJob, view: PlainView, output: claims.Output) -> int:
    """Returns the signal that stopped the job, if one did."""
    running = asyncio.create_task(job.run())
    received: list[int] = []
    has_offered = False
    debugger = None

    def stop(number: int) -> None:
        received.append(number)
        if number == signal.SIGINT and (received.count(number) > 1 or has_offered):
            running.cancel()
        elif len(received) == 1:
            if number == signal.SIGINT:
                view.say("stopping. Press Ctrl-C again to stop at once, without saving")
            job.end()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    phase = job.status.phase
    while not running.done():
        await asyncio.wait([running], timeout=_SHOW_SECONDS)
        view.show_status(job.spec, job.status)
        if debugger is None and job.status.breakpoints:  # only now, since its imports would slow every start
            from ddpjob_operator.client.command.terminal_debugger import TerminalDebugger

            debugger = TerminalDebugger(output.folder, view)
        if debugger is not None:
            debugger.follow(job.status)
        if job.status.phase == "Suspended" != phase and not job.is_ending:
            view.say("the job is suspended. Resume it on the page, or press Ctrl-C to leave it at that")
        phase = job.status.phase
        if received and job.status.reason == storage_waits.REASON and not has_offered:
            has_offered = True
            view.say("the newest state is not saved yet, and is tried again. Press Ctrl-C to stop without it")
    with contextlib.suppress(asyncio.CancelledError):
        running.result()
    return received[0] if received else 0


def _introduce(name: str, spec: JobSpec, output: claims.Output, metrics_urls: list[str]) -> None:
    say(f"{name}: {summary.size(spec)}")
    resumes = any((output.folder / "checkpoints").glob("step-*"))
    say(f"output in {output.name}{', resuming from the checkpoints there' if resumes else ''}")
    say(f"metrics at {' '.join(metrics_urls)}")


def _show_event(view: PlainView, event: Event) -> None:
    if event.reason != "Suspended":
        view.say(f"{event.reason}: {event.message}" if event.warning else event.message)
    for line in event.details.splitlines():
        view.say(f"  {line}")


def _show_output(view: PlainView, pipe: IO[bytes], pod: str, index: int) -> None:
    for line in lines_of(pipe, pod, index):
        view.show_line(line)
