"""Prepares a worker before its script starts, so that an unchanged script is protected (`spec.protect: auto`).

It seeds the random generators, and sets import hooks. When the script imports torch, one of them starts the observer,
which counts steps. When it imports `Trainer` or Lightning, another installs our front end for that framework.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ddpjob.trackers.own import patches
from ddpjob.wire.settings import SEED_FILE, JobSettings

# By the module that has a framework's trainer. The warm process imports none, since some read RANK at import.
FRONT_ENDS = {
    "transformers.trainer": "ddpjob.frontends.hugging_face",
    "lightning.pytorch.trainer.trainer": "ddpjob.frontends.lightning",
    "pytorch_lightning.trainer.trainer": "ddpjob.frontends.lightning",
}


def derive_seed(*key: object) -> int:
    """Stored runs resume by it, so the same key must give the same number in every release."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def install() -> None:
    """A script with no seed of its own must start the same in every attempt, or its `random_split` leaks."""
    settings = JobSettings.from_environment()
    if (job_seed := settings.seed) is None:
        return
    with contextlib.suppress(OSError, ValueError):
        job_seed = abs(int(Path(settings.output_dir or "", SEED_FILE).read_bytes()))
    os.environ.update(dataclasses.replace(settings, seed=job_seed).as_environment())
    seed = derive_seed(job_seed, int(os.environ["RANK"]))
    patches.install(settings.output_dir, int(os.environ["RANK"]), after_import)
    random.seed(derive_seed(seed, "random"))
    after_import("numpy.random", lambda numpy: numpy.seed(derive_seed(seed, "numpy") % 2**32))
    after_import("torch", lambda torch: torch.manual_seed(seed))
    after_import("torch", lambda _: importlib.import_module("ddpjob.frontends.observer").observe())
    for module, front_end in FRONT_ENDS.items():
        after_import(module, functools.partial(_adapt, front_end))


def _adapt(front_end: str, module: ModuleType) -> None:
    importlib.import_module(front_end).install(module)


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Without a warm start, the script must be the first to import torch."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, action))


class _ImportWatch:
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name: str | None = name
        self._action = action

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # while the other finders look
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._name = name
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name:
                self._name = None
                self._action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
