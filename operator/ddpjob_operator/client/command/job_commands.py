"""The commands for jobs that are on a cluster."""

from collections.abc import Callable

import click

from ddpjob_operator.client.command.options import JobName, cluster_options, connect, print_object
from ddpjob_operator.client.command.retry_command import retry
from ddpjob_operator.client.command.terminal import say, say_error
from ddpjob_operator.errors import Error, JobNotFound

_name = click.argument("name", type=JobName())
_names = click.argument("names", metavar="NAME...", type=JobName(), nargs=-1, required=True)


@click.command("list")
@click.option("-A", "--all-namespaces", is_flag=True)
@click.option("-o", "--output", type=click.Choice(["json", "yaml", "name", "wide"]))
@cluster_options
def list_jobs(all_namespaces: bool, output: str | None) -> None:
    """List jobs."""
    client = connect()
    jobs = client.list(all_namespaces=all_namespaces)
    if output in ("json", "yaml"):
        print_object({"apiVersion": "v1", "kind": "List", "items": [job.manifest for job in jobs]}, output)
    elif output == "name":
        click.echo("".join(f"ddpjob/{job.name}\n" for job in jobs), nl=False)
    elif jobs:
        from ddpjob_operator.client.command import tables

        tables.print_jobs(jobs, all_namespaces, is_wide=output == "wide")
    else:
        say(f"there is no job in {'any namespace' if all_namespaces else f'the namespace {client.namespace}'}")


@click.command()
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]))
@cluster_options
@_name
def describe(name: str, output: str | None) -> None:
    """Say what a job is doing, why it waits or failed, and what its attempts were."""
    client = connect()
    job = client.get(name)
    if output is not None:
        print_object(job.manifest, output)
        return
    from ddpjob_operator.client.command import describing

    describing.describe(client.connection, job)


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on through restarts and replaced pods, until the job ends.")
@click.option("--tail", type=click.IntRange(-1, 10**9), default=-1, help="Only this many of the past lines.")
@click.option("--rank", type=click.IntRange(0), help="Only this rank's lines.")
@click.option("--attempt", type=click.IntRange(1), help="Only this attempt's lines.")
@cluster_options
@_name
def logs(name: str, follow: bool, tail: int, rank: int | None, attempt: int | None) -> None:
    """Print the output of all a job's pods, lost ones too, with each line's rank."""
    client, is_silent = connect(), True
    for line in client.logs(name, follow=follow, tail=None if tail < 0 else tail, rank=rank, attempt=attempt):
        is_silent = False
        click.echo(line)
    if is_silent and not follow and tail:
        status = client.get(name).status
        state = f"is {status.phase}{f': {status.message}' * bool(status.message)}"
        is_too_late = attempt is not None and attempt > status.attempt
        say(f"there is no such output. The job {f'has had {status.attempt} attempt(s)' if is_too_late else state}")


@click.command()
@click.option("--nodes", "--replicas", "option", type=int, help="In place of NODES.")
@cluster_options
@_name
@click.argument("nodes", type=int, required=False)
def scale(name: str, nodes: int | None, option: int | None) -> None:
    """Change a job's number of nodes. It stops between two steps, and loses none."""
    given = [count for count in (nodes, option) if count is not None]
    if len(given) != 1:
        raise click.UsageError("Give the number of nodes, once: ddpjob scale NAME 4")
    client = connect()
    before, after = client.get(name), client.scale(name, given[0])
    click.echo(f"ddpjob/{name} scaled")
    if after.spec.min_nodes != before.spec.min_nodes:
        say(f"minNodes was {before.spec.min_nodes}, and is now {after.spec.min_nodes}")


@click.command()
@click.option("--wait", is_flag=True, help="Return only when the job has saved and stopped.")
@cluster_options
@_names
def suspend(names: tuple[str, ...], wait: bool) -> None:
    """Stop jobs between two steps, save, and free their pods."""
    client = connect()

    def suspend_one(name: str) -> None:
        if not client.suspend(name).is_kept:
            say(f"warning: {name} has no volume and no bucket, so it will start over when it is resumed")
        if wait:
            client.wait(name, "Suspended")

    _for_each(names, suspend_one, "suspended")


@click.command()
@cluster_options
@_names
def resume(names: tuple[str, ...]) -> None:
    """Let suspended jobs carry on."""
    _for_each(names, connect().resume, "resumed")


@click.command()
@click.option("--ignore-not-found", is_flag=True)
@cluster_options
@_names
def delete(names: tuple[str, ...], ignore_not_found: bool) -> None:
    """Delete jobs, with their pods and their code. They save first, and their output stays."""
    _for_each(names, connect().delete, "deleted", ignore_not_found)


def _for_each(names: tuple[str, ...], act: Callable[[str], object], done: str, may_be_missing: bool = False) -> None:
    has_failed = False
    for name in names:
        try:
            act(name)
            click.echo(f"ddpjob/{name} {done}")
        except Error as error:
            if not (may_be_missing and isinstance(error, JobNotFound)):
                say_error(error)
                has_failed = True
    raise SystemExit(int(has_failed))


COMMANDS = (list_jobs, describe, logs, scale, suspend, resume, retry, delete)
