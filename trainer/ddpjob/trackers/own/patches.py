"""Lists which tracker module gets which patch, and installs the patches.

It imports none of those modules. Each is patched only if and when the script imports it.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ddpjob.trackers.own import csv_rows, event_files, folders, wandb_runs
from ddpjob.trackers.own.memory import Memory

_Patch = Callable[[ModuleType, Memory], None]

_PATCHES: list[tuple[str, _Patch]] = [
    ("wandb", wandb_runs.keep_runs),
    ("torch.utils.tensorboard.writer", folders.keep_writers_folder),
    ("torch.utils.tensorboard.writer", event_files.drop_repeats_at_exit),
    ("transformers.integrations.integration_utils", folders.keep_trainers_folder),
    ("transformers.training_args", folders.keep_trainers_folder),  # before transformers 5
    *(
        (f"{package}.loggers.{logger}", folders.keep_versions)
        for package in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
        for logger in ("tensorboard", "csv_logs")
    ),
    ("lightning.fabric.loggers.csv_logs", csv_rows.keep_rows),
    ("lightning_fabric.loggers.csv_logs", csv_rows.keep_rows),
]


def install(output_dir: str | None, rank: int, on_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    if output_dir is not None:
        memory = Memory(Path(output_dir), rank)
        for name, patch in _PATCHES:
            on_import(name, functools.partial(_apply, patch, memory))


def _apply(patch: _Patch, memory: Memory, module: ModuleType) -> None:
    with contextlib.suppress(Exception):  # a release that is built in another way is left alone
        patch(module, memory)
