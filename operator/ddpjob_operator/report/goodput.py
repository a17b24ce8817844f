"""Prepares the report's goodput bar, which shows how much of a job's time went into useful steps and each overhead."""

import math
from dataclasses import dataclass

from ddpjob_operator.spec.status import Goodput

_MEANINGS = {
    "useful": "Steps done for the first time, and the script's own work",
    "startup": "Up to the training loop, and the workers' exit",
    "data": "Waiting for the training loader",
    "snapshot": "Taking snapshots, and waiting for commits",
    "recovery": "From a fault or a resize until training went on",
    "repeated": "Steps that an earlier attempt had done",
}


@dataclass(frozen=True)
class Part:
    name: str
    meaning: str
    seconds: float
    percent: float


def split(goodput: Goodput) -> list[Part]:
    """The useful part comes first. Empty if no time has been counted."""
    parts = goodput.parts()
    total = sum(parts.values())
    if not 0 < total < math.inf:
        return []
    return [Part(name, _MEANINGS[name], seconds, 100 * (seconds / total)) for name, seconds in parts.items()]
