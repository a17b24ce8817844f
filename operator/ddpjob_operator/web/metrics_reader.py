"""Follows a job's growing metrics.jsonl for the page's charts, and reads only the bytes that are new.

If the job has rolled the file back, the reader notices and starts over.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from ddpjob_operator.client.job import Job
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.report.curves import History
from ddpjob_operator.report.folder import METRICS

_RETRY_SECONDS = 10
# So much of what was read last is read again, to notice that the file was rolled back.
_OVERLAP_BYTES = 256


class MetricsReader:
    def __init__(self, open_output: Callable[[Job], Output], period: object, reads_once: bool) -> None:
        """`reads_once` is for a file that cannot change, and whose reader pod should not stay."""
        self.period = period
        self.history, self.changing = History(), threading.Lock()
        self.has_read, self.problem = False, ""
        self._open_output, self._reads_once = open_output, reads_once
        self._output: Output | None = None
        self._position, self._overlap = 0, b""
        self._thread: threading.Thread | None = None
        self._next_at = 0.0

    def catch_up(self, job: Job, wait_seconds: float) -> None:
        """After that long it goes on in the background."""
        if (self._thread is None or not self._thread.is_alive()) and time.monotonic() >= self._next_at:
            self._thread = threading.Thread(target=self._read, args=(job,), name="ddpjob-page-curves", daemon=True)
            self._thread.start()
        if self._thread is not None:
            self._thread.join(wait_seconds)

    def close(self) -> None:
        self._reads_once = True  # so an output that is still being opened is closed too
        output, self._output = self._output, None
        if output is not None:
            output.close()

    def _read(self, job: Job) -> None:
        try:
            output = self._output = self._output or self._open_output(job)
            with contextlib.suppress(FileNotFoundError):
                while not self._read_on(output):
                    self.history, self._position, self._overlap = History(), 0, b""
        except (Error, ValueError) as error:  # the second is for an output that was closed meanwhile
            is_forbidden = isinstance(error, Refused) and error.status == 403
            self.problem = f"{'your role does not let you read its files. ' * is_forbidden}{error}"
            self._next_at, output_in_doubt, self._output = time.monotonic() + _RETRY_SECONDS, self._output, None
            if output_in_doubt is not None:
                output_in_doubt.close()
            return
        self.has_read, self.problem = True, ""
        if self._reads_once:
            self._next_at = math.inf
            self.close()

    def _read_on(self, output: Output) -> bool:
        """False if the file no longer begins as it did."""
        expected = self._overlap
        for chunk in output.chunks(METRICS, self._position - len(expected)):
            if not expected.startswith(chunk[: len(expected)]):
                return False
            new, expected = chunk[len(expected) :], expected[len(chunk) :]
            with self.changing:
                self.history.feed(new)
            self._position, self._overlap = self._position + len(new), (self._overlap + new)[-_OVERLAP_BYTES:]
        return not expected
