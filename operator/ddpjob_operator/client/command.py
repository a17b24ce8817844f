"""The command line. Each command's module is imported when it runs, so that `--help` answers at once."""

from pathlib import Path

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="ddpjob")
def main() -> None:
    """PyTorch data-parallel training, where a fault costs seconds and never changes the result."""


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "--module", "is_module", is_flag=True, help="TARGET is a module, as with python -m.")
@click.option("--nodes", type=int, help="Agents to start, each in the part of a pod.  [default: 1]")
@click.option("--workers-per-node", type=int, help="Training processes on each node.  [default: its GPUs, or 1]")
@click.option("--gpus-per-node", type=int, help="[default: one for each worker if the machine has that many, or 0]")
@click.option(
    "--output-dir",
    type=click.Path(path_type=Path, readable=False),
    help="Resumes what it holds.  [default: a new folder under ddpjob-runs/]",
)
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
@click.argument("target", required=False)
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def run(
    is_module: bool,
    nodes: int | None,
    workers_per_node: int | None,
    gpus_per_node: int | None,
    output_dir: Path | None,
    metrics_port: int | None,
    metrics_host: str,
    target: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Run a job on this machine.

    TARGET is a DDPJob manifest (.yaml, .yml, .json, or - for standard input), a script, or with -m a module.
    Options go before it, and ARGS after it reach the script as typed.

    Exits with 0 only if the job succeeded, and leaves its status as status.json in the output folder.
    Ctrl-C stops between two steps and saves.
    """
    from ddpjob_operator.client import run_locally

    sizes = {"nodes": nodes, "workersPerNode": workers_per_node, "gpusPerNode": gpus_per_node}
    request = run_locally.Request(
        target=target,
        is_module=is_module,
        arguments=list(arguments),
        sizes={field: size for field, size in sizes.items() if size is not None},
        output_dir=output_dir,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
    )
    raise SystemExit(run_locally.run(request))
