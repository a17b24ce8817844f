"""Shows a running job where there is no terminal: its output as it is, and now and then a line of progress."""

import contextlib
import math
import time

from ddpjob_operator.client.command import summary, terminal
from ddpjob_operator.client.log_lines import LogLine
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus

_PLAIN_SECONDS = 10


class PlainView:
    def __init__(self) -> None:
        self._told_at, self._told_step = -math.inf, 0

    def say(self, message: str) -> None:
        terminal.say(message)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """While a debugger has the terminal."""
        return contextlib.nullcontext()

    def show_line(self, line: LogLine) -> None:
        with contextlib.suppress(OSError):  # the job matters more than a closed pipe
            print(line, flush=True)

    def show_status(self, spec: JobSpec, status: JobStatus) -> None:
        progress = status.progress
        is_news = progress and progress.steps_per_second and progress.step != self._told_step and not status.is_final
        if progress and is_news and time.monotonic() > self._told_at + _PLAIN_SECONDS:
            self._told_at, self._told_step = time.monotonic(), progress.step
            self.say(", ".join([f"step {summary.steps(progress)}", *summary.vitals(status)]))
