"""Lists the objects of a Lightning Trainer whose attributes are saved when they change, such as its callbacks.

It also lists the attributes to leave out, such as readings of the clock. `calls/attributes.py` does the saving.
"""

import collections
from typing import Any

import torch

from ddpjob.frontends.calls import script
from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.digests import is_record

# Callbacks that only show or measure something. They belong to one process, and start afresh in the next.
_SHOWING = ("ProgressBar", "ModelSummary", "DeviceStatsMonitor", "ThroughputMonitor")
# Readings of this process's clock, and what `Progress` keeps.
_OF_THE_TRAINER = ("_train_start_time", "_last_val_time", "val_check_batch")
_SEEN_THROUGH = (dict, list, tuple, set, collections.deque, torch.Tensor)


def is_a(item: object, *names: str) -> bool:
    """By the name of a class, since each of the two packages has its own."""
    return any(each.__name__ in names for each in type(item).__mro__)


def watched(trainer: Any) -> tuple[dict[str, Any], set[str]]:
    """The roots and the skipped paths for `Attributes`."""
    roots: dict[str, Any] = {"trainer": trainer}
    states: dict[str, Any] = {"precision": trainer.precision_plugin}
    states |= {f"scheduler {number}": each.scheduler for number, each in enumerate(trainer.lr_scheduler_configs)}
    loggers = [each for each in trainer.loggers if is_record(type(each))]
    for item in (*trainer.callbacks, *loggers, trainer.datamodule):
        if item is None or is_a(item, *_SHOWING):
            continue
        name = type(item).__name__
        name += "'" * sum(each.rstrip("'") == name for each in roots)
        if is_a(item, "Timer"):
            states[name] = item
            continue
        roots[name] = item
        if values.is_stateful(item) and any(_is_opaque(each) for each in vars(item).values() if each is not trainer):
            states[name] = _StateOf(item)
    skipped = {
        f"trainer.{name}"
        for name, value in vars(trainer).items()
        if name in _OF_THE_TRAINER or type(value) not in values.PLAIN
    }
    skipped |= {f"trainer.{name}" for name in _OF_THE_TRAINER} | {f"{name}._last_time_checked" for name in roots}
    # It is keyed by ids.
    skipped |= {
        f"model.{name}".rstrip(".") + "._metric_attributes" for name, _ in trainer.lightning_module.named_modules()
    }
    return {**roots, "state of": states, "script": script.script_variables()}, skipped


class _StateOf:
    """For an object that holds something which only its own `state_dict` can look into."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def state_dict(self) -> Any:
        return self._item.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._item.load_state_dict(state)


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    is_known = kind in values.PLAIN or issubclass(kind, _SEEN_THROUGH) or values.is_stateful(value) or is_record(kind)
    return not is_known and not callable(value)
