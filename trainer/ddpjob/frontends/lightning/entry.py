"""Replaces Lightning's `Trainer.fit` with a version that ddpjob protects.

If ddpjob does not know the release of Lightning, or cannot protect the set-up, the original method runs and the user is
told why.
"""

import functools
import inspect
import os
import sys
from types import ModuleType
from typing import Any

from ddpjob.frontends.calls import script
from ddpjob.frontends.calls.patches import unknown_release
from ddpjob.frontends.lightning import one_group
from ddpjob.frontends.lightning.checkpoint_files import CheckpointFiles
from ddpjob.frontends.lightning.opening import Opening
from ddpjob.frontends.lightning.parts import is_a
from ddpjob.state import weights

OLDEST, NEWEST = (2, 4), (2, 6)
_FINDERS = ("LearningRateFinder", "BatchSizeFinder")
# They train by themselves, or replace parts of the model or the schedulers on the way.
_UNKNOWN_CALLBACKS = (*_FINDERS, "StochasticWeightAveraging", "ModelPruning")
_KNOWN_PRECISIONS = ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision")


def install(module: ModuleType) -> None:
    """`module` has the class `Trainer`."""
    original, pid, package = module.Trainer.fit, os.getpid(), module.__name__.partition(".")[0]
    if hasattr(module, "_AcceleratorConnector"):
        one_group.remember_options(module._AcceleratorConnector)

    @functools.wraps(original)
    def fit(trainer: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        run = functools.partial(original, trainer, model, *arguments, **options)
        if script.is_left_alone(pid):
            return run()
        CheckpointFiles.between_calls.close()
        if (obstacle := unknown_release(package, sys.modules[package].__version__, OLDEST, NEWEST)) is None:
            one_group.widen(trainer)
        one_group.check(trainer)
        if obstacle is None and _is_tuning(trainer):  # it is short, and puts the weights back
            return run()
        if obstacle := obstacle or _obstacle(trainer, model, package):
            script.watch_only(obstacle)
            return run()
        with Opening(trainer):
            return run()

    module.Trainer.fit = fit


def _is_tuning(trainer: Any) -> bool:
    return any(is_a(each, *_FINDERS) and each._early_exit for each in trainer.callbacks)


def _obstacle(trainer: Any, model: Any, package: str) -> str | None:
    if not hasattr(model, "training_step"):
        return "fit() was given no LightningModule"
    strategy, fit_loop, epoch_loop = trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop
    optimization = epoch_loop.automatic_optimization, epoch_loop.manual_optimization
    loops = fit_loop, epoch_loop, epoch_loop.val_loop, *optimization
    kind, precision = type(strategy).__name__, type(trainer.precision_plugin).__name__
    sharded = weights.older_sharding(model.parameters())
    unknown = {
        kind: kind not in ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
        or not _is_from(package, strategy),
        "processes that Lightning starts by itself": one_group.starts_processes(strategy),
        "a DDP communication hook that has state": getattr(strategy, "_ddp_comm_state", None) is not None,
        type(trainer.accelerator).__name__: not is_a(trainer.accelerator, "CPUAccelerator", "CUDAAccelerator"),
        precision: precision not in _KNOWN_PRECISIONS,
        f"a model with a {sharded}": sharded is not None,
        "a training_step that takes dataloader_iter": "dataloader_iter"
        in inspect.signature(model.training_step).parameters,
        "a loop other than its own": not all(_is_from(package, each) for each in loops),
        **{name: any(is_a(each, name) for each in trainer.callbacks) for name in _UNKNOWN_CALLBACKS},
    }
    return next((f"ddpjob cannot protect Lightning with {what}" for what, is_used in unknown.items() if is_used), None)


def _is_from(package: str, item: object) -> bool:
    is_patched = any(callable(value) and hasattr(type(item), name) for name, value in vars(item).items())
    return type(item).__module__.startswith(f"{package}.") and not is_patched
