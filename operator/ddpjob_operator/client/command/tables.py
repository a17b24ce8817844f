"""Tables without borders, as kubectl prints them."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timezone

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ddpjob_operator.client.command import summary
from ddpjob_operator.client.command.terminal import duration, inert
from ddpjob_operator.client.job import Job


def print_table(rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    table = Table.grid(padding=(0, 3))
    for row in rows:
        table.add_row(*(Text(inert(str(cell))) for cell in row))
    console = Console(width=10_000)  # nothing is cut or folded, so that grep finds it
    for line in console.render_lines(table, pad=False):
        click.echo((" " * indent + "".join(segment.text for segment in line)).rstrip())


def age(moment: datetime) -> str:
    seconds = max(0.0, (datetime.now(timezone.utc) - moment).total_seconds())
    return duration(seconds) if seconds >= 10 else f"{seconds:.0f}s"


def print_jobs(jobs: list[Job], with_namespace: bool, is_wide: bool) -> None:
    rows = []
    for job in jobs:
        status = job.status
        row: dict[str, object] = {"NAMESPACE": job.namespace} if with_namespace else {}
        row |= {
            "NAME": job.name,
            "PHASE": status.phase,
            "NODES": f"{status.nodes}/{job.spec.nodes}",
            "STEP": summary.steps(status.progress) if status.progress else "-",
            "RESTARTS": status.restarts,
            "AGE": age(job.created),
            "REASON": status.reason,
        }
        if is_wide:
            row["GPUS"] = job.spec.pods * job.spec.gpus_per_node
            row["GOODPUT"] = f"{status.goodput.ratio:.0%}" if status.goodput else "-"
            row["PROTECTION"] = status.protection or "-"
            row["MESSAGE"] = " ".join(status.message.split())
        rows.append(row)
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])
