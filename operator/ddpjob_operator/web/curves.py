"""Supplies the data for the page's charts: the metrics that a job has reported, with marks at its faults and resizes.

The values come from metrics.jsonl. If that cannot be read, they are sampled from the job's status instead.
"""

import functools
import threading
import time
from typing import Any

from ddpjob_operator.client.job import Job
from ddpjob_operator.report.charts import needs_log_scale
from ddpjob_operator.report.curves import Curve, History
from ddpjob_operator.report.folder import METRICS
from ddpjob_operator.report.timeline import timeline_of
from ddpjob_operator.report.wording import number
from ddpjob_operator.web.metrics_reader import MetricsReader
from ddpjob_operator.web.places import Place, key_of

_IDLE_SECONDS = 60
# How long a look waits for the file.
_FIRST_SECONDS, _USUAL_SECONDS = 3.0, 0.5
_SAMPLED = "Shown are the values that the job's status has had while this page was open, since"


class Curves:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._followers: dict[tuple[str, str], _Follower] = {}

    def of(self, job: Job) -> dict[str, Any]:
        follower = self._followers.setdefault((key_of(job), job.uid), _Follower(self._place))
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
    """Answers with what it has. The file is read on a thread, since a dead node or a new pod may take minutes."""

    def __init__(self, place: Place) -> None:
        self.used_at = time.monotonic()
        self._place = place
        self._looking = threading.Lock()
        self._reader: MetricsReader | None = None
        # The last reader that has got to the file's end.
        self._shown: MetricsReader | None = None
        # For a user who may not read the file.
        self._samples, self._sampled_step = History(), -1

    def look(self, job: Job) -> dict[str, Any]:
        with self._looking:
            self.used_at = time.monotonic()
            self._sample(job)
            reader = self._reader_for(job)
            if reader is not None:
                reader.catch_up(job, _USUAL_SECONDS if self._shown else _FIRST_SECONDS)
                self._shown = reader if reader.has_read else self._shown
            problem = reader.problem if reader else ""
            if self._shown is not None:
                with self._shown.changing:
                    return _described(self._shown.history, problem)
            is_loading = reader is not None and not problem
            return _described(self._samples if problem else History(), problem and f"{_SAMPLED} {problem}", is_loading)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def _reader_for(self, job: Job) -> MetricsReader | None:
        """A new one for each attempt, whose rank 0 may be in another pod, and for the time after the last."""
        status = job.status
        is_between = status.current_attempt is None and status.phase == "Restarting"
        if not status.attempt or (is_between and not self._place.is_local):
            return None
        period = status.attempt, status.current_attempt is None and not self._place.is_local
        if self._reader is None or self._reader.period != period:
            self.close()
            opener = functools.partial(self._place.open_output, is_for_curves=True)
            self._reader = MetricsReader(opener, period, reads_once=period[1])
        return self._reader

    def _sample(self, job: Job) -> None:
        if (progress := job.status.progress) is not None and progress.step > self._sampled_step:
            self._sampled_step = progress.step
            self._samples.add({name: ([progress.step], [float(value)]) for name, value in progress.metrics.items()})


def _described(history: History, problem: str, is_loading: bool = False) -> dict[str, Any]:
    notes = [problem] * bool(problem)
    notes += [f"Damaged lines of {METRICS} were skipped: {history.damaged_lines:,}"] * bool(history.damaged_lines)
    notes += [f"Only the first {len(history.curves)} names are drawn"] * history.has_more_names
    curves = [{"name": name, **_points_of(curve)} for name, curve in history.curves.items()]
    return {"curves": curves, "notes": notes, "isLoading": is_loading}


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
