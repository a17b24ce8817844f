"""The commands that read a job's output: from its claim or its bucket, or with no cluster from a URI or a folder."""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ddpjob.uris import is_uri
from ddpjob_operator.client.command.options import JobName, cluster_options, connect, print_object
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.errors import Error

if TYPE_CHECKING:
    from ddpjob_operator.client.outputs import Output

_JOB_NAME = re.compile(r"[a-z0-9][-a-z0-9.]*")


@click.command()
@click.option("--only", multiple=True, metavar="PATTERN", help="A file, a folder or a pattern. May be repeated.")
@click.option("--step", type=click.IntRange(0), help="This step's checkpoint, in place of the newest.")
@click.option("--all-checkpoints", is_flag=True, help="The earlier checkpoints too.")
@cluster_options
@click.argument("name", type=JobName())
@click.argument("path", type=click.Path(readable=False), required=False)
def download(name: str, path: str | None, only: tuple[str, ...], step: int | None, all_checkpoints: bool) -> None:
    """Copy a job's output to this machine, while it runs or afterwards.

    NAME is a job, a bucket's URI or an output folder. PATH is the folder to fill, by default ./NAME. It gets all
    files, the newest checkpoint and the named ones. What is there already is not fetched again.
    """
    from ddpjob_operator.client import downloading

    opener, path = _opener(name), path or Path(name).name or "output"
    click.echo(downloading.download(opener, path, only=only, step=step, all_checkpoints=all_checkpoints))


@click.command()
@click.option("-o", "--output", "form", type=click.Choice(["json", "yaml"]))
@cluster_options
@click.argument("name", type=JobName())
def checkpoints(name: str, form: str | None) -> None:
    """List a job's checkpoints, newest first.

    NAME is a job, a bucket's URI or an output folder.
    """
    from rich.filesize import decimal

    from ddpjob_operator.client.checkpoints import checkpoints_in
    from ddpjob_operator.client.command.tables import age, print_table

    with _opener(name)() as output:
        found = checkpoints_in(output)
    if form is not None:
        items = [
            {"step": each.step, "attempt": each.attempt, "name": each.name, "size": each.size, "state": each.state}
            | {"time": each.time and each.time.isoformat(), "path": each.usual_path}
            for each in found
        ]
        print_object({"output": output.place, "items": items}, form)
    elif found:
        rows = [
            [
                each.step,
                each.attempt,
                decimal(each.size),
                age(each.time) if each.time else "-",
                each.state,
                each.usual_path,
            ]
            for each in found
        ]
        print_table([["STEP", "ATTEMPT", "SIZE", "AGE", "STATE", "PATH"], *rows])
    else:
        say(f"there is no checkpoint in {output.place}")


@click.command()
@click.argument("checkpoint")
@click.argument("out", type=click.Path(readable=False))
def export(checkpoint: str, out: str) -> None:
    """Write a checkpoint's model as safetensors, for from_pretrained.

    CHECKPOINT is a checkpoint's folder or an output folder, on this machine or as a bucket's URI. It may be sharded.
    OUT is a folder, which gets model.safetensors and a transformers model's config, or a .safetensors file.
    """
    from ddpjob.wire.protocol import python_program

    if is_uri(out):
        raise Error("an export goes to a folder on this machine, and not to a URI. Name a folder")
    if importlib.util.find_spec("torch") is None:
        raise Error("an export needs torch. Install it with: pip install 'ddpjob[trainer]'")
    os.execv(sys.executable, [sys.executable, "-c", python_program("ddpjob.exporting"), checkpoint, out])


def _opener(name: str) -> "Callable[[], Output]":
    """A job goes before a folder of its name, which is most likely an earlier download."""
    from ddpjob_operator.client.outputs import output_at

    if not is_uri(name) and _JOB_NAME.fullmatch(name):
        try:
            client = connect()
            client.get(name)
            return functools.partial(client.output, name)
        except Error as error:
            if not Path(name).is_dir():
                raise
            say(f"reading the folder ./{name}, since {str(error).partition('. ')[0]}")
    return functools.partial(output_at, name)


COMMANDS = (download, checkpoints, export)
