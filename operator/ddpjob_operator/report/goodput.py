"""Splits a job's active time into the parts of one bar."""

import math
from dataclasses import dataclass

from ddpjob_operator.spec.status import Goodput


@dataclass(frozen=True)
class Part:
    name: str
    meaning: str
    seconds: float
    percent: float


def split(goodput: Goodput) -> list[Part]:
    """The useful part comes first. Empty if no time has been counted."""
    parts = [
        ("useful", "Steps done for the first time, and the script's own work", goodput.useful_seconds),
        ("startup", "Up to the training loop, and the workers' exit", goodput.startup_seconds),
        ("data", "Waiting for the training loader", goodput.data_seconds),
        ("snapshot", "Taking snapshots, and waiting for commits", goodput.snapshot_seconds),
        ("recovery", "From a fault or a resize until training went on", goodput.recovery_seconds),
        ("repeated", "Steps that an earlier attempt had done", goodput.repeated_seconds),
    ]
    total = sum(seconds for _, _, seconds in parts)
    if not 0 < total < math.inf:
        return []
    return [Part(name, meaning, seconds, 100 * (seconds / total)) for name, meaning, seconds in parts]
