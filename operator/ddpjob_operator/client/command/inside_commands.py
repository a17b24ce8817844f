"""The commands that look into a running job, on this machine or on a cluster."""

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ddpjob.wire.visits import MAX_PROFILED_STEPS
from ddpjob_operator.client.command.options import JobName, cluster_options, connect, given_cluster
from ddpjob_operator.client.command.terminal import inert, say
from ddpjob_operator.errors import Error

if TYPE_CHECKING:
    from ddpjob_operator.client.in_folder import FolderClient
    from ddpjob_operator.client.on_cluster import Client

_name = click.argument("name", type=JobName())
_timeout = click.option("--timeout", type=click.IntRange(1), default=600, show_default=True, help="In seconds.")
_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash || exec sh")


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="[default: 8720, or any that is free]")
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@click.option("-A", "--all-namespaces", is_flag=True)
@cluster_options
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
def ui(folder: Path | None, port: int | None, no_browser: bool, all_namespaces: bool) -> None:
    """Watch and steer jobs in a browser: the cluster's, or the local runs in FOLDER.

    The page is served on 127.0.0.1 with your own kubeconfig, and opens only at the address that is printed.
    """
    from ddpjob_operator.web import places, server

    if folder is not None and (given_cluster() or all_namespaces):
        raise click.UsageError("Give a FOLDER of local runs or a cluster's options, and not both.")
    place = places.OnCluster(connect(), all_namespaces) if folder is None else places.InFolder(folder)
    server.serve(place, port, opens_browser=not no_browser)


@click.command()
@cluster_options
@_name
def stacks(name: str) -> None:
    """Print where every rank is now. Equal stacks are shown once, and the odd rank first.

    NAME is a job, here or on the cluster, or a local run's output folder.
    """
    client, name = _find(name)
    for group in client.stacks(name):
        mark = "   <-- stands out" * group.stands_out
        click.secho(inert(group.title) + mark, bold=True, fg="red" if group.stands_out else None)
        click.echo("".join(f"  {inert(frame)}\n" for frame in group.frames))


@click.command()
@click.option("--steps", type=click.IntRange(1, MAX_PROFILED_STEPS), default=5, show_default=True)
@click.option(
    "--rank", "ranks", type=int, multiple=True, help="May be repeated.  [default: the first 16, and stragglers]"
)
@click.option("-o", "--output", type=click.Path(file_okay=False), help="The traces' folder.  [default: a new one here]")
@_timeout
@cluster_options
@_name
def profile(name: str, steps: int, ranks: tuple[int, ...], output: str | None, timeout: int) -> None:
    """Profile a job's next steps, with no restart and no change to its result."""
    from ddpjob_operator.client.command.tables import print_table

    client, name = _find(name)
    found = client.profile(name, steps, ranks=ranks, path=output, timeout=timeout)
    click.secho(f"Steps {found.first_step + 1} to {found.first_step + found.steps}: {found.finding}\n", bold=True)
    by_rank = [
        [each.rank, f"{each.step_seconds * 1e3:.1f} ms", f"{each.data_share:.0%}", f"{each.peers_share:.0%}"]
        for each in found.ranks
    ]
    print_table([["RANK", "STEP", "WAITS FOR DATA", "WAITS FOR PEERS"], *by_rank])
    click.echo()
    top = [[f"{each.seconds * 1e3:.2f} ms", f"{each.calls:.4g}", each.name[:100]] for each in found.operations]
    print_table([["PER STEP", "CALLS", "OPERATION"], *top])
    click.echo(f"\nEach rank's trace is in {found.ranks[0].trace.parent}. Perfetto opens them as they are.")


@click.command()
@_timeout
@cluster_options
@_name
def save(name: str, timeout: int) -> None:
    """Write a checkpoint after the current step, and wait for it. The job trains on."""
    client, name = _find(name)
    checkpoint = client.save(name, timeout)
    click.echo(f"step {checkpoint.step} is saved in {inert(checkpoint.path)}")
    if not client.get(name).is_kept:
        say(f"warning: {name} has no volume and no bucket, so the checkpoint ends with its pod")


@click.command()
@click.option("--rank", type=int, help="[default: the lowest that waits]")
@cluster_options
@_name
def debug(name: str, rank: int | None) -> None:
    """Open pdb on a rank that waits at a breakpoint().

    Ctrl-D leaves, and the rank goes on waiting. `quit` fails the job.
    """
    from ddpjob_operator.client.command import conversing

    client, name = _find(name)
    conversing.follow_breakpoints(client, name, rank)


@click.command("exec", context_settings={"ignore_unknown_options": True})
@click.option("--rank", type=int, default=0, show_default=True)
@cluster_options
@_name
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
def execute(name: str, rank: int, command: tuple[str, ...]) -> None:
    """Run a command, or a shell, in a rank's pod and working directory. On a cluster this needs kubectl."""
    from ddpjob_operator.client.in_folder import FolderClient
    from ddpjob_operator.client.inside import routes, visiting
    from ddpjob_operator.spec.job import TRAINER

    client, name = _find(name)
    pod, command = visiting.member_of(client.get(name), rank).pod, command or _SHELL
    if isinstance(client, FolderClient):
        words = routes.command_here(client.sockets_of(name), pod, rank, command)
    elif kubectl := shutil.which("kubectl"):
        cluster = [
            f"--{option}={value}" for option, value in (given_cluster() | {"namespace": client.namespace}).items()
        ]
        terminal = ["--tty"] * (sys.stdin.isatty() and sys.stdout.isatty())
        words = [kubectl, *cluster, "exec", "--stdin", *terminal, pod, "-c", TRAINER, "--"]
        words += routes.command_in_pod(rank, command)
    else:
        raise Error("`ddpjob exec` needs kubectl, which is not on PATH. Install it, or call the Python client's `exec`")
    os.execv(words[0], words)


def _find(name: str) -> "tuple[Client | FolderClient, str]":
    """A local run that is live goes before a cluster's job of its name, unless a cluster's option is given."""
    from ddpjob.files import STATUS_FILE
    from ddpjob_operator.client.in_folder import FolderClient
    from ddpjob_operator.local import presence
    from ddpjob_operator.spec.metadata import SUBDOMAIN

    def is_meant(output: Path) -> bool:
        record = FolderClient(output.parent).record(output.name)
        return output == Path(name).resolve() or (record is not None and record.job["metadata"]["name"] == name)

    outputs = [] if given_cluster() else list(filter(is_meant, presence.live_outputs()))
    if len(outputs) > 1:
        raise Error(f"several local runs are called {name}. Name one by its folder: {', '.join(map(str, outputs))}")
    if not outputs and not SUBDOMAIN.fullmatch(name):
        if not Path(name, STATUS_FILE).is_file():
            raise Error(f"{name!r} is neither a job's name nor a run's output folder")
        outputs = [Path(name).resolve()]
    if outputs:
        return FolderClient(outputs[0]), outputs[0].name
    try:
        client = connect()
        client.get(name)
    except Error as error:
        raise error if given_cluster() else Error(f"no local run is called {name}, and {error}") from None
    return client, name


COMMANDS = (ui, stacks, profile, save, debug, execute)
