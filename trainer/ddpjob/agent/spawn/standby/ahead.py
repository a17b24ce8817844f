"""Lists the modules that a framework imports late, on its way to the first step.

A standby loads them after the script's own imports, so that a restarted worker does not wait for them either.
"""

import sys
from collections.abc import Iterator

from ddpjob.agent.spawn.hooks import FRONT_ENDS
from ddpjob.agent.spawn.standby.leading import Statement

# By the module that leads to them.
_LATER = {
    **FRONT_ENDS,
    "peft.tuners.tuners_utils": "peft.utils.transformers_weight_conversion",
    "accelerate.accelerator": "torch.distributed.algorithms.ddp_comm_hooks",
}


def statements() -> Iterator[Statement]:
    for module, later in _LATER.items():
        if module in sys.modules:
            yield Statement(f"import {later}", __file__, 1, __name__, later)
