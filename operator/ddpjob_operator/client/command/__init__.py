"""The `ddpjob` command."""

from ddpjob_operator.client.command.cli import as_kubectl_plugin, complete_for_kubectl, main

__all__ = ["as_kubectl_plugin", "complete_for_kubectl", "main"]
