"""The commands that need no cluster and start no job."""

import shlex
from pathlib import Path

import click
from click import shell_completion

from ddpjob.uris import is_uri
from ddpjob_operator.client.command.inputs import read_file
from ddpjob_operator.client.command.options import print_object
from ddpjob_operator.client.command.terminal import say, say_error
from ddpjob_operator.errors import Error

_FILE = click.Path(allow_dash=True, readable=False)


@click.command()
@click.argument("files", metavar="FILE...", type=_FILE, nargs=-1, required=True)
def validate(files: tuple[str, ...]) -> None:
    """Check DDPJob manifests as the API server would.

    A FILE is YAML or JSON, or - for standard input. Objects of other kinds are passed over.
    """
    from ddpjob_operator.spec.manifest import read_manifests

    has_failed = False
    for file in files:
        try:
            data, origin = read_file(file)
            for manifest in read_manifests(data, origin):
                click.echo(f"{origin}: ddpjob/{manifest.name} is valid")
        except Error as error:
            say_error(error)
            has_failed = True
    raise SystemExit(int(has_failed))


@click.command()
@click.option("--entrypoint", help="The image's entry point, for a job that relies on it. A DDPJob does not use it.")
@click.argument("file", type=_FILE)
def convert(file: str, entrypoint: str | None) -> None:
    """Turn a Kubeflow PyTorchJob or TrainJob into a DDPJob.

    The DDPJob goes to standard output. What has no equivalent is named on standard error.
    """
    from ddpjob_operator import convert as converting

    try:
        words = shlex.split(entrypoint or "")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--entrypoint") from None
    result = converting.convert(*read_file(file), words or None)
    click.echo(result.yaml, nl=False)
    for note in result.notes:
        say(note)


@click.command()
@click.option("-o", "--output", "page", type=click.Path(path_type=Path, dir_okay=False), help="The file to write.")
@click.argument("output_dir", type=click.Path(readable=False))
def report(output_dir: str, page: Path | None) -> None:
    """Write report.html into a job's output folder: its curves, attempts and goodput.

    For a bucket's URI, it goes into the current folder.
    """
    from ddpjob_operator.report import write_report

    if is_uri(output_dir):
        from ddpjob_operator.client.bucket_report import write_report_of

        page, notes = write_report_of(output_dir, page)
    else:
        page, notes = write_report(Path(output_dir), page)
    for note in notes:
        say(note)
    click.echo(page)


@click.command()
def schema() -> None:
    """Print a DDPJob's JSON Schema, for editors."""
    from ddpjob_operator.spec.editor_schema import editor_schema

    print_object(editor_schema(), "json")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. For bash: source <(ddpjob completion bash)"""
    kind = shell_completion.get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "ddpjob", "_DDPJOB_COMPLETE").source())


COMMANDS = (validate, convert, report, schema, completion)
