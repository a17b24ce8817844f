"""Starts a temporary job for `ddpjob doctor`, and deletes it afterwards."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ddpjob_operator.client.base import BaseClient
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.client.request import JobOptions, request_for
from ddpjob_operator.errors import Error


@contextlib.contextmanager
def started(client: BaseClient, program: dict[str, Any], options: JobOptions) -> Iterator[str]:
    """Gives the job's name once it has started, and deletes the job afterwards."""
    name = client.create(request_for(program, "doctor", options, {})).name
    try:
        for news in client.waits(name):
            say(news)
        yield name
    finally:
        with contextlib.suppress(Error):
            client.delete(name)
