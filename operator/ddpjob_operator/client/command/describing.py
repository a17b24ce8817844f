"""`ddpjob describe`. The first lines say why a job is not running, or why it failed."""

import contextlib
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone

import click

from ddpjob_operator.client.advice import advice_for, message_of
from ddpjob_operator.client.command import summary
from ddpjob_operator.client.command.tables import age, print_table
from ddpjob_operator.client.command.terminal import duration, inert
from ddpjob_operator.client.connection import Connection
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.pod_logs import pods_of
from ddpjob_operator.errors import Refused
from ddpjob_operator.lifecycle.blame import cut_off_in_words
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.status import AttemptSummary, FailureRecord, parse_time

_TRACEBACK_LINES = 10
_EVENTS = 8
_BAR_WIDTH = 24


def describe(connection: Connection, job: Job) -> None:
    status = job.status
    colour = summary.colour(status)
    reason = f" ({status.reason})" if status.reason != status.phase else ""
    click.echo(f"{job.name}: {click.style(status.phase + reason, colour, bold=True)}")
    _print_indented(message_of(job))
    if advice := advice_for(job):
        _print_indented(advice)
    for condition in (each for each in status.conditions if each.reason in ("CheckpointFailed", "NoProgress")):
        _print_indented(f"Warning: {condition.message}")
    if status.last_failure is not None:
        _print_failure(status.last_failure, _TRACEBACK_LINES if status.phase in ("Failed", "Restarting") else 0)
    click.echo()
    print_table(_facts(job))
    _print_section("Attempts", ["#", "TIMELINE", "STARTED", "LASTED", "NODES", "STEPS", "ENDED"], list(_timeline(job)))
    with contextlib.suppress(Refused):  # a role may cover jobs alone
        _print_section("Pods", ["NAME", "PHASE", "NODE", "AGE"], [_pod_row(pod) for pod in pods_of(connection, job)])
        events = connection.items(f"{connection.core}/events", fieldSelector=f"involvedObject.uid={job.uid}")
        latest = sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))[-_EVENTS:]
        _print_section("Events", ["AGE", "TYPE", "REASON", "MESSAGE"], [_event_row(event) for event in latest])


def _print_indented(text: str) -> None:
    click.echo(textwrap.indent(inert(text), "  "))


def _print_section(title: str, head: Sequence[str], rows: list[Sequence[object]]) -> None:
    if rows:
        click.secho(f"\n{title}", bold=True)
        print_table([head, *rows], indent=2)


def _print_failure(failure: FailureRecord, traceback_lines: int) -> None:
    known = {"attempt": failure.attempt or None, "rank": failure.rank, "exit code": failure.exit_code}
    details = [f"{name} {value}" for name, value in known.items() if value is not None]
    details += [f"{failure.pod} on {failure.node}" if failure.node else failure.pod] if failure.pod else []
    when = f", {age(failure.time)} ago" if failure.time else ""
    click.echo(f"\n{click.style('Last failure', bold=True)}: {failure.reason}{when} ({', '.join(details)})")
    _print_indented("\n".join(failure.message.splitlines()[-traceback_lines:]) if traceback_lines else failure.summary)
    if failure.cut_off:
        _print_indented(cut_off_in_words(failure))


def _facts(job: Job) -> Iterator[tuple[str, str]]:
    spec, status = job.spec, job.status
    yield "Runs", textwrap.shorten(shlex.join(["-m"] * (spec.entry == "module") + spec.program), 200)
    elastic = f", or down to {spec.fewest_nodes} node(s)" if spec.fewest_nodes < spec.nodes else ""
    yield "Size", f"{summary.size(spec)}{elastic}"
    for spare in status.spares or ():
        where = f"{spare.pod} on {spare.node}" if spare.node else spare.pod
        yield "Spare", f"{where} is ready" if spare.ready else f"{where} is not ready: {spare.message}"
    for failed in status.failed_checks or ():
        where = f"{failed.pod} on {failed.node}" if failed.node else failed.pod
        yield "Failed check", f"{where}, {age(failed.time)} ago: {failed.message}"
    if status.protection is not None:
        yield "Protection", f"{status.protection}: {status.protection_reason}"
    if (progress := status.progress) is not None:
        epoch = [] if status.recovery.only_watched else [f"epoch {progress.epoch}"]
        yield "Progress", ", ".join([f"step {summary.steps(progress)}", *epoch, *summary.pace(status)])
        if progress.metrics:
            yield "Reported", ", ".join(summary.metrics(progress, 6))
    allowed, window = spec.failure_policy.max_restarts, spec.failure_policy.restart_window_seconds
    yield "Restarts", f"{status.restarts}{f', and {allowed} may come in {window} s' if window else f' of {allowed}'}"
    if status.goodput is not None:
        yield "Goodput", summary.goodput(status.goodput)
    yield from (("Straggler", summary.straggler(each)) for each in status.stragglers)
    if (checkpoint := status.last_checkpoint) is not None:
        when = f", {age(status.last_checkpoint_time)} ago" if status.last_checkpoint_time else ""
        yield "Checkpoint", checkpoint.path + when
    yield "Output", job.output_text if job.is_kept else "no volume and no bucket, so it ends with the pods"
    if spec.checkpoint.secret_name:
        yield "Keys", f"from the Secret {spec.checkpoint.secret_name}"
    yield "Created", f"{age(job.created)} ago, in the namespace {job.namespace}"


def _timeline(job: Job) -> Iterator[Sequence[object]]:
    attempts, now = job.status.attempts, datetime.now(timezone.utc)
    for attempt in attempts:
        start, end = attempt.start_time, attempt.end_time or now
        whole = max(((attempts[-1].end_time or now) - attempts[0].start_time).total_seconds(), 1e-3)
        left, right = (
            _BAR_WIDTH * (moment - attempts[0].start_time).total_seconds() / whole for moment in (start, end)
        )
        first = min(max(round(left), 0), _BAR_WIDTH - 1)
        bar = ("." * first + "#" * max(1, round(right) - first)).ljust(_BAR_WIDTH, ".")
        ended = f"{attempt.reason}: {attempt.summary}" if attempt.summary else attempt.reason or "-"
        lasted = duration((end - start).total_seconds())
        yield attempt.attempt, bar, f"{age(start)} ago", lasted, attempt.nodes, _steps_of(attempt, job), ended


def _steps_of(attempt: AttemptSummary, job: Job) -> str:
    last = job.status.progress.step if attempt.end_time is None and job.status.progress else attempt.last_step
    return "-" if attempt.first_step is None else f"{attempt.first_step} to {last}"


def _pod_row(pod: Object) -> Sequence[object]:
    metadata = pod["metadata"]
    phase = "Terminating" if "deletionTimestamp" in metadata else pod.get("status", {}).get("phase", "Pending")
    return metadata["name"], phase, pod["spec"].get("nodeName", "-"), _age_of(metadata)


def _event_row(event: Object) -> Sequence[object]:
    message = textwrap.shorten(event.get("message", ""), 200)
    return _age_of(event["metadata"]), event.get("type", ""), event.get("reason", ""), message


def _age_of(metadata: Object) -> str:
    return age(parse_time(metadata["creationTimestamp"]))
