"""The axes of the report's charts: chooses round ticks, and places a value between them.

It computes in Decimal, since the range between two floats can overflow or round to zero.
"""

import math
from dataclasses import dataclass
from decimal import Decimal

from ddpjob_operator.report.wording import duration, number

MAX_LABEL_DIGITS = 6
ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass(frozen=True)
class Axis:
    low: Decimal
    high: Decimal
    labels: dict[Decimal, str]
    is_log: bool = False
    """If so, the other fields hold exponents."""
    remark: str = ""

    def percent(self, value: float) -> float:
        return self._percent(Decimal(math.log10(value)) if self.is_log else _exact(value))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self._percent(value), label) for value, label in self.labels.items()]

    def _percent(self, value: Decimal) -> float:
        if self.low == self.high:
            return 50.0
        return round(float(100 * (value - self.low) / (self.high - self.low)), 2)


def value_axis(lowest: float, highest: float) -> Axis:
    low, high = _exact(lowest), _exact(highest)
    if low == high:
        return Axis(low, high, {low: number(lowest)})
    gap = _round_up((high - low) / 5)
    ticks = [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
    # Labels that differ only in a late digit would not fit, so they say how far they are above the lowest.
    if max(abs(low), abs(high)).adjusted() - gap.adjusted() >= MAX_LABEL_DIGITS:
        distances = [tick - ticks[0] for tick in ticks]
        labels = {tick: f"+{label}" for tick, label in zip(ticks, _labels(distances), strict=True)}
        return Axis(ticks[0], ticks[-1], labels, remark=f"axis from {_labels(ticks[:1])[0]}")
    return Axis(ticks[0], ticks[-1], dict(zip(ticks, _labels(ticks), strict=True)))


def log_axis(lowest: float, highest: float) -> Axis:
    low, high = math.floor(math.log10(lowest)), math.ceil(math.log10(highest))
    gap = _whole_gap(Decimal(high - low) / 6)
    exponents = range(low + -low % gap, high + 1, gap)
    labels = _labels([Decimal(10) ** exponent for exponent in exponents])
    ticks = dict(zip(map(Decimal, exponents), labels, strict=True))
    return Axis(Decimal(low), Decimal(high), ticks, is_log=True, remark="log scale")


def step_axis(first: int, last: int) -> Axis:
    # Long labels need more room.
    gap = _whole_gap(Decimal(last - first) / (7 if last < 100_000 else 5))
    steps = range(first + -first % gap, last + 1, gap)
    return Axis(Decimal(first), Decimal(last), {Decimal(step): f"{step:,}" for step in steps})


def time_axis(seconds: float) -> Axis:
    day = ROUND_SECONDS[-1]
    gap = next((each for each in ROUND_SECONDS if each >= seconds / 6), 0)
    gap = gap or day * _whole_gap(_exact(seconds / 6 / day))
    labels = {Decimal(each): duration(each) for each in range(0, int(seconds) + 1, gap)}
    return Axis(Decimal(0), _exact(seconds), labels)


def _exact(value: float) -> Decimal:
    """As it was written: 0.1, and not the binary fraction just above it."""
    return Decimal(repr(value))


def _round_up(gap: Decimal) -> Decimal:
    """To 1, 2 or 5 times a power of ten."""
    return next(each for digit in (1, 2, 5, 10) if (each := Decimal(digit).scaleb(gap.adjusted())) >= gap)


def _whole_gap(gap: Decimal) -> int:
    return int(_round_up(max(gap, Decimal(1))))


def _labels(ticks: list[Decimal]) -> list[str]:
    """All in one notation."""
    is_plain = all(-4 <= tick.adjusted() < 6 for tick in ticks if tick)
    return [format(tick.normalize(), ",f" if is_plain else "e").replace("e+", "e") if tick else "0" for tick in ticks]
