"""Saves and restores what `self.log` has gathered: the latest values, and the sums of the epoch so far.

Lightning saves neither, so a resumed epoch would otherwise log other means.
"""

import builtins
import sys
from typing import Any

import torch

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_SUMS = ("cumulated_batch_size", "_forward_cache", "_computed", "_update_count", "has_reset")


def read_latest(trainer: Any) -> dict[str, Any]:
    """Past the Trainer's properties, which may compute a value and talk to other ranks."""
    connector = trainer._logger_connector
    return {name: {key: _kept(value) for key, value in getattr(connector, name).items()} for name in _LATEST}


def write_latest(trainer: Any, state: dict[str, Any]) -> None:
    for name in _LATEST:
        latest = {key: _placed(value, trainer) for key, value in state[name].items()}
        setattr(trainer._logger_connector, name, latest)


def read_sums(trainer: Any) -> dict[str, Any]:
    connector = trainer._logger_connector
    names = {id(each): name for name, each in trainer.lightning_module.named_modules()}
    return {
        "hook": [connector._current_fx, connector._first_loop_iter],
        "results": [{key: _read_one(each, names) for key, each in one.items()} for one in _collections(trainer)],
    }


def write_sums(trainer: Any, state: dict[str, Any]) -> list[str]:
    """Returns the names that it could not restore."""
    connector, lost = trainer._logger_connector, []
    connector._current_fx, connector._first_loop_iter = state["hook"]
    for collection, stored in zip(_collections(trainer), state["results"], strict=True):
        collection.clear()
        for key, one in stored.items():
            if one["is_restorable"]:
                collection[key] = _build_one(trainer, sys.modules[type(collection).__module__], one)
            elif not one["sums"]["has_reset"]:
                lost.append(one["meta"]["name"])
    return lost


def _collections(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop._results, trainer.fit_loop.epoch_loop.val_loop._results]


def _read_one(result: Any, names: dict[int, str]) -> dict[str, Any]:
    meta, sync = result.meta, result.meta.sync
    value = _kept(result.value) if result.is_tensor else names.get(id(result.value))
    return {
        "meta": {key: each for key, each in vars(meta).items() if key not in ("reduce_fx", "_sync")},
        "reduce_fx": [meta.reduce_fx in (sum, min, max), meta.reduce_fx.__name__],
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        # A tensor, or the name of one of the model's metrics.
        "value": value,
        "sums": {name: _kept(vars(result)[name]) for name in _SUMS if name in vars(result)},
        "is_restorable": value is not None and sync.group is None,
    }


def _build_one(trainer: Any, module: Any, stored: dict[str, Any]) -> Any:
    is_built_in, name = stored["reduce_fx"]
    meta = module._Metadata(**stored["meta"], reduce_fx=getattr(builtins if is_built_in else torch, name))
    meta.sync = module._Sync(fn=trainer.strategy.reduce, **stored["sync"])
    is_tensor = isinstance(value := stored["value"], torch.Tensor)
    result = module._ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
    result.value = _placed(value, trainer) if is_tensor else trainer.lightning_module.get_submodule(value)
    vars(result).update({name: _placed(each, trainer) for name, each in stored["sums"].items()})
    return result


def _kept(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _placed(value: Any, trainer: Any) -> Any:
    return value.to(trainer.strategy.root_device, copy=True) if isinstance(value, torch.Tensor) else value


def write_waiting_rows(trainer: Any) -> None:
    """A callback's rows wait in a `CSVLogger` until Lightning next logs, and a resume would not log them again."""
    for logger in trainer.loggers:
        if type(logger).__name__ == "CSVLogger" and getattr(getattr(logger, "_experiment", None), "metrics", None):
            logger.save()
