"""What a person sees while a job runs: on a terminal a live bar under the output, and elsewhere plain lines."""

import contextlib
import os
import sys
from collections.abc import Iterator

from ddpjob_operator.client.command.plain_view import PlainView


def has_terminal() -> bool:
    return sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


@contextlib.contextmanager
def open_view(hold_seconds: float) -> Iterator[PlainView]:
    """`hold_seconds` is how long a line waits for other ranks to print the same."""
    if not has_terminal():
        yield PlainView()
        return
    from ddpjob_operator.client.command.live_view import LiveView

    with contextlib.closing(LiveView(hold_seconds)) as view:
        yield view
