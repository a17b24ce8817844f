"""Saves and restores the counters of Lightning's loops, such as the current epoch and batch.

We set them directly, because the loops' own `load_state_dict` would turn on Lightning's way of restarting, which is not
exact.
"""

import json
from typing import Any

from ddpjob.frontends.lightning.parts import is_a
from ddpjob.frontends.rewind import values


def read(trainer: Any) -> str:
    state: dict[str, Any] = {
        name: {
            key: value.state_dict() if is_a(value, "_BaseProgress") else value
            for key, value in vars(loop).items()
            if key != "max_batches" and (type(value) in values.PLAIN or is_a(value, "_BaseProgress"))
            if value is not None  # a loader that is not there yet
        }
        for name, loop in _loops(trainer).items()
    }
    state["seen"] = list(trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader.items())
    state["val_check_batch"] = trainer.val_check_batch if trainer.train_dataloader is not None else None
    return json.dumps(state)


def write(trainer: Any, text: str, has_other_size: bool) -> None:
    state = json.loads(text)
    for name, loop in _loops(trainer).items():
        for key, value in state[name].items():
            if isinstance(value, dict):
                getattr(loop, key).load_state_dict(value)
            else:
                vars(loop)[key] = value
    trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader.update(state["seen"])
    if state["val_check_batch"] is not None and not has_other_size:
        trainer.val_check_batch = state["val_check_batch"]


def move_to_batch(trainer: Any, index: int) -> None:
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.ready = current.started = current.processed = current.completed = index


def steps_of(global_step: int, optimizers: int) -> int:
    """Lightning counts each optimizer's steps. Where they take turns, this is a little too low."""
    return global_step // max(1, optimizers)


def total_steps(trainer: Any) -> int:
    """0 if unknown."""
    total = trainer.estimated_stepping_batches
    if total == trainer.max_steps:
        total = steps_of(total, len(trainer.optimizers))
    return int(total) if 0 < total < float("inf") else 0


def _loops(trainer: Any) -> dict[str, Any]:
    epoch = trainer.fit_loop.epoch_loop
    inner = {"validation": epoch.val_loop, "automatic": epoch.automatic_optimization}
    return {"fit": trainer.fit_loop, "epoch": epoch, "manual": epoch.manual_optimization, **inner}
