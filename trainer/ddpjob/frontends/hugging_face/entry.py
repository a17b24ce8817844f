"""Replaces `Trainer.train` with a version that ddpjob protects.

If ddpjob does not know the release of transformers, or cannot protect the set-up, the original method runs and the user
is told why.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpjob.frontends.calls import script, settings
from ddpjob.frontends.calls.call import separate_copies
from ddpjob.frontends.calls.patches import unknown_release
from ddpjob.frontends.hugging_face.training import Training
from ddpjob.frontends.rewind.loaders import length_of
from ddpjob.state import weights
from ddpjob.state.shards import pieces

OLDEST, NEWEST = (4, 57), (5, 27)
_NAME = "transformers.Trainer.train"
# Settings that may differ from one start to the next, and change no result.
_INCIDENTAL = (
    *("output_dir", "overwrite_output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank"),
    *("report_to", "disable_tqdm", "log_", "hub_", "push_to_hub", "project", "trackio", "_", "transformers_version"),
    "fsdp",
    # Saving a model writes these into its config, so a later call has them only if the one before has really trained.
    *("architectures", "dtype", "torch_dtype"),
)


def install(module: ModuleType) -> None:
    """`module` is `transformers.trainer`."""
    original, pid = module.Trainer.train, os.getpid()

    @functools.wraps(original)
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **options: Any) -> Any:
        def run(checkpoint: Any) -> Any:
            return original(trainer, checkpoint, trial, *rest, **options)

        if script.is_left_alone(pid):
            return run(resume_from_checkpoint)
        if (obstacle := _obstacle(module, trainer, trial)) is not None:
            script.watch_only(obstacle)
            return run(resume_from_checkpoint)
        return _train(module, trainer, run, resume_from_checkpoint)

    module.Trainer.train = train


def _train(module: ModuleType, trainer: Any, run: Callable[[Any], Any], checkpoint: Any) -> Any:
    if trainer.args.world_size < (workers := int(os.environ.get("WORLD_SIZE", 1))):
        raise separate_copies(workers, "On CPUs, pass use_cpu=True to TrainingArguments")
    if workers > 1 and trainer.model_wrapped is trainer.model and not pieces.is_sharded([trainer.model]):
        # Accelerate gives no DDP wrapper to a model that a Trainer has used, even to evaluate. Each would train alone.
        vars(trainer.model).pop("_is_accelerate_prepared", None)
    own = _own_checkpoint(module, trainer, checkpoint)
    with script.protected_call(_NAME, trainer.args.device, _settings(trainer), own) as call:
        with Training(module, trainer, call):
            result = run(checkpoint if call.stored is None else None)
            call.end(json.dumps(result, default=float))
        return result


def _obstacle(module: ModuleType, trainer: Any, trial: Any) -> str | None:
    if reason := unknown_release("transformers", sys.modules["transformers"].__version__, OLDEST, NEWEST):
        return reason
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    loops = (getattr(trainer, name, None) for name in ("_inner_training_loop", "_run_epoch"))
    sharded = weights.older_sharding(trainer.model.parameters())
    optimizer = str(getattr(args.optim, "value", args.optim))
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    parallel = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    unknown = {
        kind: kind not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP"),
        "FSDP's version 1. Set fsdp_config={'version': 2}": getattr(fsdp, "fsdp_version", 2) != 2,
        "pipeline parallelism": (getattr(parallel, "pp_size", None) or 1) > 1,
        f"a model with a {sharded}": sharded is not None,
        "a model that is split over devices": trainer.is_model_parallel,
        "a quantized model": getattr(trainer.model, "is_quantized", False),
        f"optim={optimizer}": "layerwise" in optimizer or "lomo" in optimizer,
        "auto_find_batch_size": args.auto_find_batch_size,
        "hyperparameter_search": trial is not None,
        "a training loop other than Trainer's own": any(_file_of(each) != module.__file__ for each in loops if each),
    }
    return next((f"ddpjob cannot protect Trainer with {what}" for what, is_used in unknown.items() if is_used), None)


def _file_of(method: Any) -> str | None:
    return getattr(getattr(method, "__code__", None), "co_filename", None)


def _own_checkpoint(module: ModuleType, trainer: Any, checkpoint: Any) -> script.OwnCheckpoint | None:
    folder = Path(trainer.args.output_dir).resolve()
    path = (module.get_last_checkpoint(folder) if folder.is_dir() else None) if checkpoint is True else checkpoint
    if not path:
        return None
    try:
        step = int(json.loads(Path(path, module.TRAINER_STATE_NAME).read_bytes())["global_step"])
    except (OSError, ValueError, KeyError):
        step = -1
    return script.OwnCheckpoint(str(path), step, Path(path).resolve().is_relative_to(folder))


def _settings(trainer: Any) -> dict[str, Any]:
    model, data = trainer.model, trainer.train_dataset
    configs = {"": trainer.args, "config.": getattr(model, "config", None)}
    configs |= {f"adapter {name}: ": each for name, each in getattr(model, "peft_config", {}).items()}
    chosen = {
        f"{prefix}{key}": value
        for prefix, config in configs.items()
        if hasattr(config, "to_dict")
        for key, value in config.to_dict().items()
        if not key.startswith(_INCIDENTAL) and not key.endswith("name_or_path")
    }
    return {
        **chosen,
        "the number of examples": length_of(data),
        **settings.of_examples(data),
        **settings.of_model(model),
        **settings.of_folder(trainer.args.output_dir),
    }
