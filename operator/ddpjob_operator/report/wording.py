"""Formats numbers, durations and times for the report and the web page."""

import math
from datetime import datetime, timezone
from itertools import pairwise

UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 1e4 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    digits, _, exponent = f"{value:,.5g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def duration(seconds: float) -> str:
    """In its two largest units."""
    if not 59.5 <= seconds < math.inf:
        return f"{round(seconds, 2):.3g} s"
    (size, unit), (small_size, small_unit) = next(pair for pair in pairwise(UNITS) if seconds + 0.5 >= pair[0][0])
    large, small = divmod(int(seconds / small_size + 0.5), size // small_size)
    return f"{large} {unit} {small} {small_unit}" if small else f"{large} {unit}"


def in_utc(time: datetime) -> datetime:
    return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)


def moment(time: datetime) -> str:
    return f"{in_utc(time):%Y-%m-%d %H:%M:%S} UTC"
