"""The options that several commands share, with kubectl's names."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ddpjob_operator.errors import Error

if TYPE_CHECKING:
    from ddpjob_operator.client.on_cluster import Client

Function = TypeVar("Function", bound=Callable[..., Any])

_CLUSTER_OPTIONS = {
    ("-n", "--namespace"): "[default: the context's]",
    ("--context",): "The kubeconfig's context to use.",
    ("--kubeconfig",): "[default: $KUBECONFIG, or ~/.kube/config]",
}


def cluster_options(command: Function) -> Function:
    """They may stand before the command's name too."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            context.meta[f"ddpjob.{option.name}"] = value

    for names, meaning in reversed(_CLUSTER_OPTIONS.items()):
        command = click.option(*names, help=meaning, expose_value=False, is_eager=True, callback=remember)(command)
    return command


def given_cluster(context: click.Context | None = None) -> dict[str, str]:
    """Those of the cluster options that were given, by their names."""
    remembered = (context or click.get_current_context()).meta
    return {key.removeprefix("ddpjob."): value for key, value in remembered.items() if key.startswith("ddpjob.")}


def connect(context: click.Context | None = None, namespace: str | None = None) -> "Client":
    from ddpjob_operator.client.on_cluster import Client

    return Client(**{"namespace": namespace, **given_cluster(context)})


class JobName(click.types.StringParamType):
    name = "name"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        """Takes what `kubectl get -o name` prints, too."""
        kind, _, name = value.partition("/")
        return name if name and kind.partition(".")[0] in ("ddpjob", "ddpjobs") else value

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        with contextlib.suppress(Error):
            return [CompletionItem(job.name) for job in connect(ctx).list() if job.name.startswith(incomplete)]
        return []


def print_object(content: Any, form: str) -> None:
    import json

    from ddpjob_operator.spec.dump import dump_yaml

    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n" if form == "json" else dump_yaml([content])
    click.echo(text, nl=False)
