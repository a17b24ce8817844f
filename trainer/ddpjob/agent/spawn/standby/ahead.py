"""Modules that a framework imports only on its way to the first step. A standby loads them after the script's own."""

import sys
from collections.abc import Iterator

from ddpjob.agent.spawn.hooks import FRONT_ENDS
from ddpjob.agent.spawn.standby.leading import Statement


def statements() -> Iterator[Statement]:
    for module, front_end in FRONT_ENDS.items():
        if module in sys.modules:
            yield Statement(f"import {front_end}", __file__, 1, __name__, front_end)
