"""Streams metrics.jsonl into curves of bounded size, which keep every extreme."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from ddpjob.wire.protocol import MAX_REPORTED_NAMES

MAX_BUCKETS = 500
MAX_LINE_BYTES = 1 << 20
# What `parse_row` raises.
NOT_A_ROW = (ValueError, OverflowError, RecursionError)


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
        # This runs for every value of the file, and `if` is much faster than min and max.
        if other.first_step < self.first_step:
            self.first_step = other.first_step
        if other.last_step > self.last_step:
            self.last_step = other.last_step
        if other.low < self.low:
            self.low = other.low
        if other.high > self.high:
            self.high = other.high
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

    def add(self, step: int, value: float) -> None:
        self._place(Bucket(step, step, value, value, value))
        while len(self._by_index) > MAX_BUCKETS:
            narrow, self._by_index = self._by_index, {}
            self._doublings += 1
            for bucket in narrow.values():
                self._place(bucket)

    def in_order(self) -> list[Bucket]:
        return [self._by_index[index] for index in sorted(self._by_index)]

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

    def add(self, step: int, value: float) -> None:
        self.last = value
        if math.isfinite(value):
            self.finite.add(step, value)
        else:
            self.not_finite.add(step, 0.0)


@dataclass
class History:
    curves: dict[str, Curve] = field(default_factory=dict)
    damaged_lines: int = 0
    has_more_names: bool = False


def read_history(file: BinaryIO) -> History:
    history = History()
    for line in _lines(file):
        try:
            step, values = parse_row(line)
        except NOT_A_ROW:
            # A last line without its end is no damage: a running job is writing it.
            history.damaged_lines += line.endswith(b"\n") and not line.isspace()
            continue
        for name, value in values.items():
            if name not in history.curves:
                if len(history.curves) == MAX_REPORTED_NAMES:
                    history.has_more_names = True
                    continue
                history.curves[name] = Curve()
            history.curves[name].add(step, value)
    return history


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Cuts an overlong line short, so that a damaged file cannot fill the memory."""
    while line := file.readline(MAX_LINE_BYTES):
        if len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
            while (rest := file.readline(MAX_LINE_BYTES)) and not rest.endswith(b"\n"):
                pass
            line += b"\n"
        yield line


def parse_row(line: bytes) -> tuple[int, dict[str, float]]:
    record = json.loads(line.decode())
    step = record.pop("step", None) if isinstance(record, dict) else None
    if type(step) is not int or not 0 <= step < 1 << 63:
        raise ValueError("no step")
    if not all(type(value) in (float, int, str) for value in record.values()):
        raise ValueError("not a number")
    return step, {name: float(value) for name, value in record.items()}
