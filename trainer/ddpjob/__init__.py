"""Makes PyTorch training survive faults, and end in the same result as it would without them.

A script can use this library in two ways. `ddpjob.protect` adds saving and resuming to a loop that the script has
written itself. `ddpjob.init` also takes over the seeds, the wrapping of the model and the order of the data, and so
turns a loop that was written for one process into a distributed one.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ddpjob.errors import Error

if TYPE_CHECKING:
    from ddpjob.frontends.guard.api import Guard, protect
    from ddpjob.frontends.run import Run, init
    from ddpjob.session.loading import load_weights

__all__ = ["Error", "Guard", "Run", "init", "load_weights", "protect"]

# Imported on first use: the agent and the operator import this package, and must not load torch.
_HOMES = {
    "init": "ddpjob.frontends.run",
    "Run": "ddpjob.frontends.run",
    "load_weights": "ddpjob.session.loading",
    "protect": "ddpjob.frontends.guard.api",
    "Guard": "ddpjob.frontends.guard.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ddpjob' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
