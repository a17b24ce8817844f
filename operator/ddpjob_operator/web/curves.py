"""Follows jobs' metrics.jsonl for the page. Each look reads only what is new."""

import contextlib
import math
import threading
import time
from typing import Any

from ddpjob_operator.client.job import Job
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.errors import Error, Refused
from ddpjob_operator.report.charts import needs_log_scale
from ddpjob_operator.report.curves import Curve, History
from ddpjob_operator.report.folder import METRICS
from ddpjob_operator.report.timeline import timeline_of
from ddpjob_operator.report.wording import number
from ddpjob_operator.web.places import Place, key_of

_IDLE_SECONDS, _RETRY_SECONDS = 60, 10
# So much of what was read last is read again, to notice that the file was rolled back.
_OVERLAP_BYTES = 256
_SAMPLED = "Shown are the values that the job's status has had while this page was open, since"


class Curves:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._followers: dict[tuple[str, str, int], _Follower] = {}

    def of(self, job: Job) -> dict[str, Any]:
        key = key_of(job), job.uid, job.status.attempt
        follower = self._followers.setdefault(key, _Follower(self._place))
        timeline = timeline_of(job.status)
        marks = [
            {"step": span.attempt.last_step, "kind": span.outcome, "text": span.attempt.summary or span.attempt.reason}
            for span in (timeline.spans if timeline else ())
            if span.outcome in ("fault", "planned") and span.attempt.last_step is not None
        ]
        return {"name": job.name, "marks": marks, **follower.look(job)}

    def forget_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        for key, follower in list(self._followers.items()):
            if time.monotonic() >= follower.used_at + seconds:
                self._followers.pop(key, follower).close()


class _Follower:
    """For one attempt, since the next may have its rank 0 in another pod."""

    def __init__(self, place: Place) -> None:
        self.used_at = time.monotonic()
        self._place = place
        self._looking = threading.Lock()
        self._output: Output | None = None
        self._history, self._position, self._overlap = History(), 0, b""
        # For a user who may not read the file.
        self._samples, self._sampled_step = History(), -1
        self._problem, self._retry_at = "", 0.0

    def look(self, job: Job) -> dict[str, Any]:
        with self._looking:
            self._sample(job)
            if job.status.attempt and time.monotonic() >= self._retry_at:
                self._catch_up(job)
            self.used_at = time.monotonic()
            is_sampled = bool(self._problem) and not self._history.curves
            history = self._samples if is_sampled else self._history
            notes = [f"{_SAMPLED} {self._problem}" if is_sampled else self._problem]
            notes += [f"Damaged lines of {METRICS} were skipped: {history.damaged_lines:,}"] * bool(
                history.damaged_lines
            )
            curves = [{"name": name, **_points_of(curve)} for name, curve in history.curves.items()]
            return {"curves": curves, "notes": list(filter(None, notes))}

    def close(self) -> None:
        output, self._output = self._output, None
        if output is not None:
            output.close()

    def _sample(self, job: Job) -> None:
        if (progress := job.status.progress) is not None and progress.step > self._sampled_step:
            self._sampled_step = progress.step
            self._samples.add({name: ([progress.step], [float(value)]) for name, value in progress.metrics.items()})

    def _catch_up(self, job: Job) -> None:
        is_at_rest = job.status.current_attempt is None and not self._place.is_local
        if is_at_rest:
            self.close()  # the pod that it was read in has ended
        try:
            self._output = self._output or self._place.open_output(job, is_for_curves=True)
            with contextlib.suppress(FileNotFoundError):
                while not self._read_on(self._output):
                    self._history, self._position, self._overlap = History(), 0, b""
        except Error as error:
            is_forbidden = isinstance(error, Refused) and error.status == 403
            self._problem = f"{'your role does not let you read its files. ' * is_forbidden}{error}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self.close()
            return
        self._problem = ""
        if is_at_rest:  # nothing changes before the next attempt, and a reader pod should not stay
            self._retry_at = math.inf
            self.close()

    def _read_on(self, output: Output) -> bool:
        """False if the file no longer begins as it did."""
        expected = self._overlap
        for chunk in output.chunks(METRICS, self._position - len(expected)):
            if not expected.startswith(chunk[: len(expected)]):
                return False
            new, expected = chunk[len(expected) :], expected[len(chunk) :]
            self._history.feed(new)
            self._position, self._overlap = self._position + len(new), (self._overlap + new)[-_OVERLAP_BYTES:]
        return not expected


def _points_of(curve: Curve) -> dict[str, Any]:
    """A value that is not finite becomes null, which the page draws as a gap."""
    finite, not_finite = curve.finite.in_order(), curve.not_finite.in_order()
    points: dict[float, list[float | None]] = {
        (each.first_step + each.last_step) // 2: [each.mean, each.low, each.high] for each in finite
    }
    points |= {each.first_step + 0.5 * (each.first_step in points): [None] * 3 for each in not_finite}
    steps = sorted(points)
    return {
        "columns": [steps, *([points[step][index] for step in steps] for index in range(3))],
        "last": number(curve.last),
        "notFinite": sum(each.count for each in not_finite),
        "isLog": needs_log_scale(finite),
    }
