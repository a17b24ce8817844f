"""Reads metrics.jsonl into one curve for each metric, in bounded memory however long the file is.

Neighbouring steps are merged into buckets. Each keeps its mean and its lowest and highest value, so no spike is lost.
"""

import bisect
import contextlib
import itertools
import json
import math
from dataclasses import dataclass, field
from typing import BinaryIO

import pydantic_core

from ddpjob.wire.protocol import MAX_REPORTED_NAMES

MAX_BUCKETS = 500
MAX_LINE_BYTES = 1 << 20
# What `parse_row` raises.
NOT_A_ROW = (ValueError, OverflowError, RecursionError)
_BLOCK_BYTES = 1 << 14

# By name: the steps, and their values.
Columns = dict[str, tuple[list[int], list[float]]]


@dataclass(slots=True)
class Bucket:
    """The finite values of neighbouring steps."""

    first_step: int
    last_step: int
    low: float
    high: float
    mean: float
    count: int = 1

    def absorb(self, other: "Bucket") -> None:
        self.first_step, self.last_step = min(self.first_step, other.first_step), max(self.last_step, other.last_step)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.count += other.count
        # Weighted, as a sum would overflow near 1e308. Clamped, as rounding could leave the range.
        share = other.count / self.count
        mean = self.mean * (1 - share) + other.mean * share
        self.mean = self.low if mean < self.low else self.high if mean > self.high else mean


class Buckets:
    """At most MAX_BUCKETS. They are one step wide at first, and double in width whenever there are too many."""

    def __init__(self) -> None:
        self._doublings = 0
        self._by_index: dict[int, Bucket] = {}

    def add(self, steps: list[int], values: list[float]) -> None:
        """`steps` ascend."""
        start = 0
        while start < len(steps):
            end = bisect.bisect_left(steps, ((steps[start] >> self._doublings) + 1) << self._doublings, start)
            own = values[start:end]
            low, high, mean = min(own), max(own), sum(own) / len(own)
            if not math.isfinite(mean):  # the sum has overflowed
                mean = sum(value / len(own) for value in own)
            self._place(Bucket(steps[start], steps[end - 1], low, high, min(high, max(low, mean)), len(own)))
            self._thin_out()
            start = end

    def in_order(self) -> list[Bucket]:
        return [self._by_index[index] for index in sorted(self._by_index)]

    def _thin_out(self) -> None:
        while len(self._by_index) > MAX_BUCKETS:
            narrow, self._by_index = self._by_index, {}
            self._doublings += 1
            for bucket in narrow.values():
                self._place(bucket)

    def _place(self, bucket: Bucket) -> None:
        holder = self._by_index.setdefault(bucket.first_step >> self._doublings, bucket)
        if holder is not bucket:
            holder.absorb(bucket)


@dataclass
class Curve:
    finite: Buckets = field(default_factory=Buckets)
    not_finite: Buckets = field(default_factory=Buckets)
    """Of these, only the steps and the counts mean anything."""
    last: float = math.nan

    def add(self, steps: list[int], values: list[float]) -> None:
        """`steps` ascend."""
        self.last, is_finite = values[-1], list(map(math.isfinite, values))
        if not all(is_finite):
            others = [step for step, holds in zip(steps, is_finite, strict=True) if not holds]
            self.not_finite.add(others, [0.0] * len(others))
            steps, values = list(itertools.compress(steps, is_finite)), list(itertools.compress(values, is_finite))
        self.finite.add(steps, values)


@dataclass
class History:
    curves: dict[str, Curve] = field(default_factory=dict)
    damaged_lines: int = 0
    has_more_names: bool = False
    # A running job may be writing it.
    unfinished_line: bytes = b""

    def feed(self, data: bytes) -> None:
        """The file's next bytes."""
        for start in range(0, len(data), _BLOCK_BYTES):
            lines, end, rest = (self.unfinished_line + data[start : start + _BLOCK_BYTES]).rpartition(b"\n")
            # A damaged file must not fill the memory.
            self.unfinished_line = rest if len(rest) < MAX_LINE_BYTES else b"?"
            if end:
                self._add_lines(lines)

    def add(self, columns: Columns) -> None:
        for name, (steps, values) in columns.items():
            if name in self.curves or len(self.curves) < MAX_REPORTED_NAMES:
                self.curves.setdefault(name, Curve()).add(steps, values)
            else:
                self.has_more_names = True

    def add_line(self, line: bytes) -> None:
        """Raises NOT_A_ROW."""
        step, values = parse_row(line)
        self.add({name: ([step], [value]) for name, value in values.items()})

    def _add_lines(self, lines: bytes) -> None:
        with contextlib.suppress(*NOT_A_ROW, TypeError, LookupError, AttributeError):
            self.add(_columns_of(lines))
            return
        for line in filter(bytes.strip, lines.split(b"\n")):  # to lose only the damaged ones
            try:
                self.add_line(line)
            except NOT_A_ROW:
                self.damaged_lines += 1


def read_history(file: BinaryIO) -> History:
    history = History()
    while data := file.read(_BLOCK_BYTES):
        history.feed(data)
    with contextlib.suppress(*NOT_A_ROW):
        history.add_line(history.unfinished_line)
    return history


def _columns_of(lines: bytes) -> Columns:
    """Many rows at once, which is several times as fast. Raises unless all are rows, in the order of their steps."""
    rows = pydantic_core.from_json(b"[%s]" % lines.replace(b"\n", b","))
    steps = [row.pop("step") for row in rows]
    is_in_order = set(map(type, steps)) == {int} and steps == sorted(steps) and steps[0] >= 0 and steps[-1] < 1 << 63
    if not is_in_order or len(rows) != lines.count(b"\n") + 1:
        raise ValueError("no steps")
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = [row[name] for row in rows if name in row]
        if bool in set(map(type, values)):
            raise ValueError("not a number")
        own = (
            steps if len(values) == len(rows) else [step for step, row in zip(steps, rows, strict=True) if name in row]
        )
        columns[name] = own, list(map(float, values))
    return columns


def parse_row(line: bytes) -> tuple[int, dict[str, float]]:
    record = json.loads(line.decode())
    step = record.pop("step", None) if isinstance(record, dict) else None
    if type(step) is not int or not 0 <= step < 1 << 63:
        raise ValueError("no step")
    if not all(type(value) in (float, int, str) for value in record.values()):
        raise ValueError("not a number")
    return step, {name: float(value) for name, value in record.items()}
