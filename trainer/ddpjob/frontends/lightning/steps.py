"""Notices which of Lightning's batches end in an optimizer step, since ddpjob saves only after those.

If the script clears its gradients in its own way, some may still be needed after a step. This module saves those too.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ddpjob.frontends.calls.call import Call
from ddpjob.frontends.calls.patches import Patches
from ddpjob.frontends.rewind.gradients import Gradients

_Stored = list[dict[int, Any]]


class Steps(Patches):
    def __init__(self, trainer: Any, call: Call) -> None:
        super().__init__()
        self._trainer, self._call = trainer, call
        self._parts = self._current_parts()
        # The ids of the optimizers that have stepped in the latest batch.
        self._stepped: set[int] = set()
        self._gradients = Gradients(list(trainer.optimizers))
        self._may_keep_gradients = not _clears_gradients(trainer.lightning_module)
        if self._may_keep_gradients:
            call.lets_save = lambda saves: self._gradients.at_safe_point("fit", self._stepped, saves)
            for optimizer in trainer.optimizers:  # Lightning does not count a step of the bare optimizer
                if hasattr(optimizer, "_optimizer_step_post_hooks"):
                    self.enter_context(optimizer.register_step_post_hook(self._after_step))
        self.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "run", self._run_batch)
        self.wrap(trainer.fit_loop.epoch_loop.manual_optimization, "run", self._run_batch)

    def read_gradients(self) -> _Stored | None:
        return self._gradients.read() if self._may_keep_gradients else None

    def write_gradients(self, stored: _Stored | None) -> None:
        if stored is not None:
            self._gradients.write(stored)

    def _run_batch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        before = self._trainer.global_step
        self._stepped.clear()
        output = original(*arguments)
        if self._stepped or self._trainer.global_step != before:
            self._call.step_done()
            if self._current_parts() != self._parts:
                self._call.admit(
                    "the script has replaced an optimizer or a scheduler during fit(), and that is not saved"
                )
        return output

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(id(optimizer))
        self._gradients.after_step(optimizer)

    def _current_parts(self) -> list[Any]:
        strategy = self._trainer.strategy
        return [*strategy.optimizers, *(each.scheduler for each in strategy.lr_scheduler_configs)]


def _clears_gradients(model: Any) -> bool:
    """Whether Lightning's own code does, after each step and before the next backward pass."""
    methods = model.optimizer_zero_grad, model.optimizer_step
    return model.automatic_optimization and all(
        getattr(each, "__qualname__", "").startswith("LightningModule.") for each in methods
    )
