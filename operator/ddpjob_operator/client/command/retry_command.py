"""`ddpjob retry`: a new job on the output of one that has stopped."""

import re
import shlex
from typing import Any, cast

import click

from ddpjob_operator.client.command.options import JobName, cluster_options, connect, given_cluster, print_object
from ddpjob_operator.client.command.start_commands import ScriptCommand, variables_of
from ddpjob_operator.client.command.terminal import say


def _quantity(context: click.Context, option: click.Parameter, given: str | None) -> str | None:
    """The API server would refuse it only when the first pod is made."""
    if given is not None and not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", given):
        raise click.BadParameter(f"{given!r} is no amount of memory. Give one such as 512Mi or 64Gi")
    return given


@click.command(cls=ScriptCommand)
@click.option("--from-step", type=int, help="Resume from this step's checkpoint, and set the later ones aside.")
@click.option("--code", type=click.Path(), help="A folder to ship, such as `.`, in place of the old job's code.")
@click.option("--script", type=click.Path(), help="Another script of that code.")
@click.option("-r", "--requirements", type=click.Path(), help="A requirements.txt in the folder of --code.")
@click.option("--name", "new_name", help="Of the new job.  [default: the old one's, with -retry and a random suffix]")
@click.option("--nodes", type=int)
@click.option("--min-nodes", type=int)
@click.option("--spares", type=int)
@click.option("--preflight/--no-preflight", default=None)
@click.option("--gpus-per-node", type=int)
@click.option("--workers-per-node", type=int)
@click.option("--memory", callback=_quantity, help="Each pod's request and limit, such as 64Gi.")
@click.option("--image")
@click.option("-e", "--env", multiple=True, callback=variables_of, metavar="NAME[=VALUE]", help="May be repeated.")
@click.option("--secret", help="The Secret with the bucket's keys.")
@click.option("--queue", help="A Kueue LocalQueue.")
@click.option("--max-restarts", type=int)
@click.option("-f", "--follow", is_flag=True, help="Show the job until it ends, and exit with 0 only if it succeeded.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Print the new job as an object.")
@cluster_options
@click.argument("old", metavar="NAME", type=JobName())
@click.argument("arguments", metavar="[-- ARGS...]", nargs=-1, type=click.UNPROCESSED)
def retry(
    old: str,
    arguments: tuple[str, ...],
    from_step: int | None,
    script: str | None,
    new_name: str | None,
    memory: str | None,
    follow: bool,
    output: str | None,
    **given: Any,
) -> None:
    """Start a new job on the output of a finished or suspended one.

    It resumes from the newest checkpoint, or from that of --from-step. What is not given here is the old job's:
    its code too. ARGS after -- replace all the old arguments.
    """
    from ddpjob_operator.client.command import following
    from ddpjob_operator.client.retrying import RetryOptions

    options = cast(RetryOptions, given)
    if memory is not None:
        options["spec"] = {"resources": {"requests": {"memory": memory}, "limits": {"memory": memory}}}
    client = connect()
    before = client.get(old)
    job = client.retry(old, arguments or None, script=script, from_step=from_step, new_name=new_name, **options)
    if output is None:
        click.echo(f"ddpjob/{job.name} created")
    else:
        print_object(job.manifest, output)
    code = f"the code in {options['code']}" if options["code"] else f"the code of {old}"
    say(f"it carries on in {before.output_text}, with {code}")
    cluster = [f"--{name}={value}" for name, value in given_cluster().items()]
    if not before.status.is_final:
        say(f"it starts once the suspended job is gone: {shlex.join(['ddpjob', 'delete', old, *cluster])}")
    again = shlex.join(["ddpjob", "logs", "-f", job.name, *cluster])
    if not follow:
        say(f"to follow it: {again}")
        return
    try:
        raise SystemExit(following.follow(client, job))
    except KeyboardInterrupt:
        say(f"the job runs on. To follow it again: {again}")
        raise
