"""The commands that start a job."""

import os
from pathlib import Path
from typing import Any, cast

import click

from ddpjob_operator.client.command.options import cluster_options, given_cluster

_preflight_option = click.option(
    "--preflight/--no-preflight", default=None, help="Check nodes, and replace a bad one.  [default: with spares]"
)
_protect_option = click.option(
    "--protect",
    type=click.Choice(["auto", "off"]),
    help="auto protects Trainer and Lightning, and seeds and watches any script. off does not.  [default: auto]",
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "--module", "is_module", is_flag=True, help="TARGET is a module, as with python -m.")
@click.option("--nodes", type=int, help="Agents to start, each in the part of a pod.  [default: 1]")
@click.option("--spares", type=int, help="More agents, which wait to take a lost node's place.  [default: 0]")
@_preflight_option
@click.option("--workers-per-node", type=int, help="Training processes on each node.  [default: its GPUs, or 1]")
@click.option("--gpus-per-node", type=int, help="[default: one for each worker if the machine has that many, or 0]")
@_protect_option
@click.option(
    "--output-dir",
    type=click.Path(readable=False),
    help="A folder, or a bucket's URI. Resumes what it holds.  [default: a new folder under ddpjob-runs/]",
)
@click.option("--from-step", type=int, help="Resume from this step's checkpoint, and set the later ones aside.")
@click.option("--max-restarts", type=int, help="How many crashes and hangs the job survives.  [default: 5]")
@click.option("--checkpoint-every-seconds", type=int, help="0 is not by time.  [default: 300]")
@click.option("--checkpoint-every-steps", type=int, help="Commit by steps as well.  [default: 0, which is never]")
@click.option("--keep", type=int, help="How many checkpoints stay.  [default: 3]")
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    help="Node 0 serves /metrics here, node 1 on the next port, and so on.  [default: 9464, or any that is free]",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    envvar="DDPJOB_METRICS_HOST",
    show_default=True,
    show_envvar=True,
    help="The address that metrics are served on.",
)
@click.option("--debug", is_flag=True, help="Open pdb at the first exception, and do not restart.")
@click.argument("target", required=False)
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def run(
    is_module: bool,
    nodes: int | None,
    spares: int | None,
    preflight: bool | None,
    workers_per_node: int | None,
    gpus_per_node: int | None,
    protect: str | None,
    output_dir: str | None,
    from_step: int | None,
    max_restarts: int | None,
    checkpoint_every_seconds: int | None,
    checkpoint_every_steps: int | None,
    keep: int | None,
    metrics_port: int | None,
    metrics_host: str,
    debug: bool,
    target: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Run a job on this machine.

    TARGET is a DDPJob manifest (.yaml, .yml, .json, or - for standard input), a script, or with -m a module.
    Options go before it, and ARGS after it reach the script as typed.

    Exits with 0 only if the job succeeded, and leaves its status as status.json in the output folder.
    Ctrl-C stops between two steps and saves.
    """
    from ddpjob_operator.client.command import run_locally

    fields: dict[tuple[str, ...], int | str | None] = {
        ("nodes",): nodes,
        ("spares",): spares,
        ("preflight",): preflight,
        ("workersPerNode",): workers_per_node,
        ("gpusPerNode",): gpus_per_node,
        ("protect",): protect,
        ("failurePolicy", "maxRestarts"): 0 if debug else max_restarts,
        ("checkpoint", "everySeconds"): checkpoint_every_seconds,
        ("checkpoint", "everySteps"): checkpoint_every_steps,
        ("checkpoint", "keep"): keep,
        ("checkpoint", "fromStep"): from_step,
    }
    request = run_locally.Request(
        target=target,
        is_module=is_module,
        arguments=list(arguments),
        fields={field: value for field, value in fields.items() if value is not None},
        output_dir=output_dir,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        debugs=debug,
    )
    raise SystemExit(run_locally.run(request))


class ScriptCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} The script's own options go after --.", ctx) from None


def variables_of(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    variables = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not equals and name not in os.environ:
            raise click.BadParameter(f"{name} is not set in this shell. Give it as {name}=VALUE")
        variables[name] = value if equals else os.environ[name]
    return variables


@click.command(cls=ScriptCommand)
@click.option("-m", "--module", "is_module", is_flag=True, help="TARGET is a module, as with python -m.")
@click.option("--name", help="[default: the script's name and a random suffix]")
@click.option("--nodes", type=int, help="Pods that train together.  [default: 1]")
@click.option("--min-nodes", type=int, help="Carry on with this many while others are away.  [default: all]")
@click.option("--spares", type=int, help="More pods, which wait to take a lost node's place.  [default: 0]")
@_preflight_option
@click.option("--gpus-per-node", type=int, help="[default: 0]")
@click.option("--workers-per-node", type=int, help="[default: the node's GPUs, or 1]")
@click.option("--image", help="Any image with Python and torch.  [default: the chart's trainer image]")
@click.option("-r", "--requirements", type=click.Path(), help="A requirements.txt, installed once in each pod.")
@click.option("-e", "--env", multiple=True, callback=variables_of, metavar="NAME[=VALUE]", help="May be repeated.")
@click.option("--code", type=click.Path(), help="The folder to ship.  [default: the current one]")
@click.option("--claim", help="The volume's claim, or '' for none.  [default: ddpjob-checkpoints, if it exists]")
@click.option(
    "--output-path",
    help="The job's folder on the volume, or a bucket's URI. Resumes what it holds.  [default: a new folder]",
)
@click.option("--secret", help="The Secret with a bucket's keys.  [default: the pods' own identity]")
@click.option("--queue", help="A Kueue LocalQueue.")
@click.option("--max-restarts", type=int, help="[default: 5]")
@_protect_option
@click.option("-f", "--follow", is_flag=True, help="Show the job until it ends, and exit with 0 only if it succeeded.")
@click.option("--dry-run", is_flag=True, help="Print the manifest, and send nothing. Needs no cluster.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Print the job as an object.")
@cluster_options
@click.argument("target", type=click.Path())
@click.argument("arguments", metavar="[-- ARGS...]", nargs=-1, type=click.UNPROCESSED)
def submit(
    target: str,
    arguments: tuple[str, ...],
    is_module: bool,
    follow: bool,
    dry_run: bool,
    output: str | None,
    **options: Any,
) -> None:
    """Ship this folder to a cluster, and run a job there.

    TARGET is a script, with -m a module, or a DDPJob manifest, whose fields the options then override.
    ARGS after -- reach the script as typed.

    What .gitignore and .ddpjobignore list stays here, and so do .git, .env and virtual environments.
    The rest may be up to 20 MiB.
    """
    from ddpjob_operator.client.command import submitting

    request = submitting.request_of(target, is_module, arguments, options)
    if dry_run:
        submitting.show(request, output or "yaml")
    else:
        raise SystemExit(submitting.send(request, follow, output))


@click.command()
@click.option("--cluster", is_flag=True, help="Check the cluster, with a job, and not this machine.")
@click.option("--full", is_flag=True, help="On a cluster: also train through two faults, and compare the results.")
@click.option("--nodes", type=int, help="[default: 1, or 2 with --full]")
@click.option("--gpus-per-node", type=int, help="[default: all of this machine's, or 0 on a cluster]")
@click.option("--workers-per-node", type=int, help="[default: the node's GPUs, or enough for two ranks]")
@click.option("--image", help="On a cluster.  [default: the chart's trainer image]")
@click.option("--claim", help="On a cluster: the volume to check.  [default: ddpjob-checkpoints, if it exists]")
@click.option("--output-dir", type=click.Path(path_type=Path), default=".", help="Here: a folder on the disk to check.")
@cluster_options
def doctor(cluster: bool, full: bool, output_dir: Path, **given: Any) -> None:
    """Check GPUs, driver, NCCL, shared memory, the volume and an all-reduce."""
    from ddpjob_operator.client.command import doctoring
    from ddpjob_operator.client.request import JobOptions

    is_remote = cluster or given_cluster() or given["image"] or given["claim"]
    options = cast(JobOptions, given)
    if full:
        raise SystemExit(doctoring.in_full(options))
    raise SystemExit(doctoring.on_cluster(options) if is_remote else doctoring.here(options, output_dir))


COMMANDS = (run, submit, doctor)
