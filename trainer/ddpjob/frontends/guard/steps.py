"""Uses torch's global hooks to count the optimizers' steps, and to notice when a protected model runs.

The guard saves only after a step. It must also know if the model runs above an inner loop, because a resume would
repeat that code with later weights.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpjob.errors import Error
from ddpjob.frontends.guard.objects import Protected
from ddpjob.state import weights
from ddpjob.state.weights import parameters_of

_SEEN_AT = "_ddpjob_seen_at"


class Steps:
    """Two optimizers that step in one item, as in a GAN, make one step."""

    def __init__(self, protected: Protected, on_step: Callable[[Optimizer, bool], None]) -> None:
        """`on_step` is told whether a new step has begun."""
        # The ids of the optimizers that have stepped in this step.
        self.stepped: set[int] = set()
        self.safe_points = 0
        self._protected = protected
        self._known = {id(optimizer) for optimizer in protected.optimizers}
        self._on_step = on_step
        self._pid = os.getpid()
        self.hook = register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():  # only then, since `disable` costs microseconds
            self._count_outside_graph(optimizer)
        else:
            self._count(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count_outside_graph(self, optimizer: Optimizer) -> None:
        self._count(optimizer)

    def _count(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._known:
            self._check_stranger(optimizer)
            return
        is_new = not self.stepped or id(optimizer) in self.stepped
        if is_new:
            self.stepped = set()
        self.stepped.add(id(optimizer))
        self._on_step(optimizer, is_new)

    def _check_stranger(self, optimizer: Optimizer) -> None:
        """One that lives between two safe points, and trains a probe or an attack of its own, leaves nothing behind."""
        if self._protected.covers(optimizer) or os.getpid() != self._pid:
            return
        seen_at = vars(optimizer).setdefault(_SEEN_AT, self.safe_points)
        if seen_at != self.safe_points or any(map(self._protected.covers, parameters_of(optimizer))):
            raise Error(
                f"the optimizer {type(optimizer).__name__} steps, and ddpjob.protect did not get it, so a fault would "
                "lose its state. Make it before the call to ddpjob.protect, and pass it and its model."
            )


class ModelWatch:
    """Tells whether a protected model has run. Its hook is gone during a step, and sits on no model."""

    def __init__(self, protected: Protected) -> None:
        self._modules = {id(each) for each in protected.modules() if next(each.parameters(), None) is not None}
        self._hook: Any = None
        self._has_run = False
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")

    def start(self) -> None:
        self._has_run = False
        self._hook = self._hook or torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def stop(self) -> bool:
        """Whether one has run since `start`."""
        if self._hook is not None:
            self._hook.remove()
        has_run, self._has_run, self._hook = self._has_run, False, None
        return has_run

    def _before_forward(self, module: torch.nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and id(weights.unwrap(module)) in self._modules:
            self.stop()
            self._has_run = True
