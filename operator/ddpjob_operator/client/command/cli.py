"""The command line. A command imports what it needs when it runs, so that `--help` answers at once."""

import io
import sys

import click
from click import shell_completion

from ddpjob_operator.client.command import file_commands, inside_commands, job_commands, output_commands, start_commands
from ddpjob_operator.client.command.options import cluster_options
from ddpjob_operator.client.command.terminal import say_error
from ddpjob_operator.errors import Error

_SECTIONS = {
    "Start a job": start_commands.COMMANDS,
    "Jobs on a cluster": job_commands.COMMANDS,
    "Look into a running job": inside_commands.COMMANDS,
    "A job's output": output_commands.COMMANDS,
    "Files, with no cluster": file_commands.COMMANDS,
}
_NO_FILES = ":4"  # how kubectl's completion protocol ends a list of words


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # a job may print what the terminal cannot show
        try:
            return super().invoke(ctx)
        except Error as error:
            say_error(error)
            ctx.exit(1)
        except KeyboardInterrupt:
            ctx.exit(130)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(each.name), each.get_short_help_str(limit=80)) for each in commands])


@click.group(
    cls=_Group,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="ddpjob")
@cluster_options
def main() -> None:
    """PyTorch data-parallel training, where a fault costs seconds and never changes the result."""


def as_kubectl_plugin() -> None:
    main(prog_name="kubectl ddpjob")


def complete_for_kubectl() -> None:
    *words, incomplete = sys.argv[1:] or [""]
    items = shell_completion.ShellComplete(main, {}, "ddpjob", "").get_completions(words, incomplete)
    names = [item.value for item in items if item.type == "plain"]
    print(*names, _NO_FILES if names else ":0", sep="\n")
