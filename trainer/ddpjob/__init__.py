"""Makes PyTorch training survive faults with the same result.

`ddpjob.protect` guards a loop of your own. `ddpjob.init` makes a single-process loop distributed as well.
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
