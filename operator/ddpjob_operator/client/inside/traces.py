"""Reads a trace of torch.profiler: which operations took the time, and how long the rank only waited for its peers."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

_COLLECTIVE = re.compile(r"gloo:|nccl", re.IGNORECASE)
_LOADER = re.compile(r"enumerate\(DataLoader\)")


class Span(NamedTuple):
    """In microseconds."""

    start: float
    end: float
    name: str


@dataclass(frozen=True)
class Reading:
    # By name: the calls, and the seconds without those of the operations inside.
    operations: dict[str, tuple[int, float]]
    loader_seconds: float
    # A collective was under way, and nothing was computed beside it.
    peers_seconds: float


def read(events: list[dict[str, Any]]) -> Reading:
    """With a GPU its kernels count, since the host only queues them."""
    threads: dict[str, dict[object, list[Span]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for event in events:
        if event.get("ph") == "X":
            span = Span(event["ts"], event["ts"] + event["dur"], event["name"])
            threads[event.get("cat", "")][event.get("tid")].append(span)
    labels = [span for spans in threads["user_annotation"].values() for span in spans]
    work = threads["kernel"] or threads["cpu_op"]
    everything = [span for spans in work.values() for span in spans]
    collectives = [span for span in everything + ([] if threads["kernel"] else labels) if _COLLECTIVE.match(span.name)]
    loading = [span for span in labels if _LOADER.match(span.name)]
    # Outer operations, such as a whole backward pass, also span its wait for the all-reduce.
    is_computing = (lambda name: not _COLLECTIVE.match(name)) if threads["kernel"] else re.compile("aten::").match
    busy = [span for span in everything if is_computing(span.name)] + loading
    operations: dict[str, tuple[int, float]] = {}
    for name, own in (each for spans in work.values() for each in _own_times(spans)):
        calls, seconds = operations.get(name, (0, 0.0))
        operations[name] = calls + 1, seconds + own / 1e6
    return Reading(operations, _covered(loading) / 1e6, (_covered(collectives + busy) - _covered(busy)) / 1e6)


def _own_times(spans: Iterable[Span]) -> Iterable[tuple[str, float]]:
    """Of one thread, where spans nest."""
    ordered = sorted(spans, key=lambda span: (span.start, -span.end))
    own = [span.end - span.start for span in ordered]
    outer: list[int] = []
    for index, span in enumerate(ordered):
        while outer and ordered[outer[-1]].end <= span.start:
            outer.pop()
        if outer:
            own[outer[-1]] -= min(span.end, ordered[outer[-1]].end) - span.start
        outer.append(index)
    return zip((span.name for span in ordered), own, strict=True)


def _covered(spans: Iterable[Span]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end, _ in sorted(spans):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total
