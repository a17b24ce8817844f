"""Shows a running job on a terminal: its output, with a live progress bar below.

A thread of its own does the drawing, so that a terminal that is slow or paused never holds up the job's recovery.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ddpjob_operator.client.command import summary
from ddpjob_operator.client.command.folding import Folder
from ddpjob_operator.client.command.plain_view import PlainView
from ddpjob_operator.client.command.terminal import inert
from ddpjob_operator.client.log_lines import LogLine
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus

_DRAW_SECONDS = 0.1
_MAX_WAITING = 20_000
_OWN = "ddpjob:"


class LiveView(PlainView):
    def __init__(self, hold_seconds: float) -> None:
        super().__init__()
        self._folder = Folder(hold_seconds)
        self._waiting = 0
        self._changing = threading.Condition()
        self._status = JobStatus()
        self._partial: LogLine | None = None
        self._closing = threading.Event()
        self._live = Live(console=Console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._drawing = threading.Lock()
        self._shows_bar = True
        self._thread = threading.Thread(target=self._draw_regularly, name="ddpjob-view", daemon=True)
        self._thread.start()

    def say(self, message: str) -> None:
        with self._changing:
            self._folder.add(LogLine(inert(message), _OWN, ""), time.monotonic())

    def show_line(self, line: LogLine) -> None:
        with self._changing:
            self._changing.wait_for(lambda: self._waiting < _MAX_WAITING)
            if line.is_partial:
                self._partial = line
                return
            self._partial = None if self._partial and self._partial.source == line.source else self._partial
            self._folder.add(line, time.monotonic())
            self._waiting += 1

    def show_status(self, spec: JobSpec, status: JobStatus) -> None:
        self._status = status
        self._folder.ranks = spec.nodes * (1 if spec.command else spec.workers)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lines go on, since workers would block on their output."""
        with self._drawing:
            self._shows_bar = False
            self._draw(is_last=True)
        try:
            yield
        finally:
            self._shows_bar = True

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _draw_regularly(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_DRAW_SECONDS)
            with self._drawing:
                self._draw(is_last)

    def _draw(self, is_last: bool) -> None:
        with self._changing:
            lines = [_marked(*each) for each in self._folder.due(math.inf if is_last else time.monotonic())]
            self._waiting = 0
            self._changing.notify_all()
        # As on a closed terminal. Workers would block on their output.
        with contextlib.suppress(Exception, SystemExit):
            if self._shows_bar:
                self._live.start()
            self._live.update(self._picture() if self._shows_bar else "")
            if lines:
                self._live.console.print(Text("\n").join(lines), soft_wrap=True)
            if self._live.is_started:
                self._live.stop() if is_last else self._live.refresh()

    def _picture(self) -> RenderableType:
        status, progress, partial = self._status, self._status.progress, self._partial
        colour = summary.colour(status)
        is_done = status.phase == "Succeeded"
        total = 1 if is_done else progress.total_steps if progress else None
        bar = ProgressBar(total, 1 if is_done else progress.step if progress else 0, 30, complete_style=colour)
        bar.finished_style = colour
        top = Table.grid(padding=(0, 1))
        top.add_row(
            Text(status.phase, f"bold {colour}"), bar, Text(f"step {summary.steps(progress)}" if progress else "")
        )
        # A local run that Ctrl-C has stopped is Suspended too, and that message's advice is for a cluster.
        is_waiting = status.reason not in ("Training", "Suspended") and not status.is_final and status.message
        rows: list[RenderableType] = [
            top,
            Text(inert(status.message if is_waiting else " · ".join(summary.vitals(status))), "dim"),
        ]
        if partial is not None:
            rows.insert(0, _marked(partial.source, partial.text))
        for row in rows:
            if isinstance(row, Text):
                row.no_wrap, row.overflow = True, "ellipsis"
        return Group(*rows)


def _marked(mark: str, text: str) -> Text:
    """As Text, so that nothing that a job prints is taken for markup."""
    if mark == _OWN:
        return Text.assemble((_OWN, "bold"), " ", text)
    return Text.assemble((f"[{mark}] ", "cyan"), Text.from_ansi(text) if "\x1b" in text else text)
