"""Describes a `fit()` by its settings: the Trainer's arguments, the hyperparameters, the model, optimizers and data.

A resume compares these with the stored ones, so that it never silently loads the state of another training.
"""

import re
from typing import Any

from ddpjob.frontends.calls.settings import as_texts, of_examples, of_folder, of_model
from ddpjob.frontends.lightning.parts import is_a
from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.loaders import length_of

_ARGUMENTS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "precision", "accumulate_grad_batches", "overfit_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "val_check_interval"),
    *("check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)
# Scripts save all their flags as hyperparameters. These may differ from one start to the next, and change no result.
_INCIDENTAL = re.compile(r"(^|_)(dir|path|folder|root|ckpt|checkpoint|resume|run|rank|workers|nodes|devices)($|_)")


def at_start(trainer: Any) -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in _ARGUMENTS}
    for prefix, owner in (("hparams", trainer.lightning_module), ("the DataModule's hparams", trainer.datamodule)):
        settings |= _flattened(prefix, getattr(owner, "hparams", {}))
    # What tells the folds of a k-fold apart.
    own = {name: each for name, each in getattr(trainer.datamodule, "__dict__", {}).items() if type(each) is int}
    settings |= _flattened(
        "the DataModule", {name: each for name, each in own.items() if "fold" in name or "split" in name}
    )
    settings |= of_examples(getattr(trainer.fit_loop._data_source.instance, "dataset", None))
    return {**settings, **of_model(trainer.lightning_module), **of_folder(trainer.default_root_dir)}


def of_optimizers(trainer: Any) -> dict[str, str]:
    """Before a checkpoint or a step has changed them."""
    settings: dict[str, Any] = {"the optimizers": [type(each).__name__ for each in trainer.optimizers]}
    settings["the schedulers"] = [type(each.scheduler).__name__ for each in trainer.lr_scheduler_configs]
    for number, optimizer in enumerate(trainer.optimizers):
        for place, group in enumerate(optimizer.param_groups):
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            settings |= _flattened(f"optimizers[{number}].param_groups[{place}]", options)
    return as_texts(settings)


def of_data(loaders: list[Any]) -> dict[str, str]:
    """A stream's length may depend on the number of workers."""
    datasets = [getattr(each, "dataset", None) for each in loaders]
    return {
        "the number of examples": str(
            [None if is_a(each, "IterableDataset") else length_of(each) for each in datasets]
        ),
        "a checksum of the examples": str([list(of_examples(each).values()) for each in datasets]),
        "batch_size": str([getattr(getattr(each, "batch_sampler", each), "batch_size", None) for each in loaders]),
    }


def _flattened(path: str, value: Any, depth: int = 4) -> dict[str, Any]:
    if is_a(value, "Namespace"):
        value = vars(value)
    if is_a(value, "Mapping", "dict") and depth:
        return {
            inner: part
            for key in value
            if not _INCIDENTAL.search(str(key))
            for inner, part in _flattened(f"{path}.{key}", value[key], depth - 1).items()
        }
    is_plain = all(type(each) in values.PLAIN for each in (value if isinstance(value, list | tuple) else [value]))
    return {path: value if is_plain else type(value).__name__}
