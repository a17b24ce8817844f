"""Lays out a chart for each curve in the report.

Positions are in percent of the plot, so that a chart stretches to any width while its text keeps its size.
"""

import statistics
from dataclasses import dataclass

from ddpjob_operator.report.axes import Axis, log_axis, step_axis, value_axis
from ddpjob_operator.report.curves import Bucket, Curve

MAX_DOTS = 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    name: str
    last: float
    steps: Axis
    values: Axis | None
    """None if no value is finite."""
    finite: list[Bucket]
    not_finite: list[Bucket]

    @property
    def line(self) -> list[Point]:
        return [self._point(bucket, bucket.mean) for bucket in self.finite]

    @property
    def dots(self) -> list[Point]:
        return self.line if len(self.finite) <= MAX_DOTS else []

    @property
    def band(self) -> list[Point]:
        """Along the highest values, and back along the lowest. Empty if nothing was thinned away."""
        if all(bucket.low == bucket.high for bucket in self.finite):
            return []
        upper = [self._point(bucket, bucket.high) for bucket in self.finite]
        return upper + [self._point(bucket, bucket.low) for bucket in reversed(self.finite)]

    @property
    def margin(self) -> int:
        """Pixels for the labels of the values. Usual ones fit the least, which keeps the plots aligned."""
        labels = self.values.labels.values() if self.values else []
        return max([62, *(7 * len(label) + 6 for label in labels)])

    def _point(self, bucket: Bucket, value: float) -> Point:
        assert self.values is not None
        return self.steps.percent((bucket.first_step + bucket.last_step) / 2), round(
            100 - self.values.percent(value), 2
        )


def lay_out(curves: dict[str, Curve], fault_steps: list[int]) -> list[Chart]:
    """All charts share one axis of steps, so that they can be compared."""
    if not curves:
        return []
    buckets = [each for curve in curves.values() for each in curve.finite.in_order() + curve.not_finite.in_order()]
    ends = [step for bucket in buckets for step in (bucket.first_step, bucket.last_step)] + fault_steps
    first, last = min(ends), max(ends)
    steps = step_axis(0 if first < last / 10 else first, last)
    charts = []
    for name, curve in curves.items():
        finite = curve.finite.in_order()
        values = _axis_for(finite) if finite else None
        charts.append(Chart(name, curve.last, steps, values, finite, curve.not_finite.in_order()))
    return charts


def _axis_for(buckets: list[Bucket]) -> Axis:
    low, high = min(bucket.low for bucket in buckets), max(bucket.high for bucket in buckets)
    return log_axis(low, high) if needs_log_scale(buckets) else value_axis(low, high)


def needs_log_scale(buckets: list[Bucket]) -> bool:
    """A loss that falls by decades, or has one huge spike, would lie flat on the floor of a linear axis."""
    if not buckets or min(bucket.low for bucket in buckets) <= 0:
        return False
    return statistics.median_low(bucket.mean for bucket in buckets) < max(bucket.high for bucket in buckets) / 50
