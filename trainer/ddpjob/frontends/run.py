"""`ddpjob.init` and the `Run` that it returns."""

import atexit
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from ddpjob.errors import Error, whole
from ddpjob.frontends.hogwild.limits import refuse
from ddpjob.frontends.hogwild.process import Process
from ddpjob.frontends.hogwild.supervisor import supervise
from ddpjob.frontends.loop import models
from ddpjob.frontends.loop.data.loaders import TrainingLoader
from ddpjob.frontends.loop.loop import Rounds
from ddpjob.frontends.loop.worker import Worker
from ddpjob.session.group import Group
from ddpjob.session.session import Session, exits_cleanly, prepare_process
from ddpjob.state.cursor import Cursor
from ddpjob.trackers import followers
from ddpjob.wire.settings import JobSettings

_NO_PART: Any = object()


def init(
    seed: int = 0,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    checkpoint_every_steps: int | None = None,
    precision: Literal["fp32", "bf16", "fp16"] = "fp32",
    strategy: Literal["ddp", "fsdp", "data_parallel"] = "ddp",
    trackers: Iterable[Literal["tensorboard", "wandb"]] = (),
) -> "Run":
    """Joins the other workers, picks the device, and gives every rank the same random state. Collective.

    A job supplies `output_dir` and `checkpoint_every_steps`. Outside one, the output goes to a new folder under
    `ddpjob-runs/`, and a given `output_dir` resumes what it holds. A later call ends this run and starts another,
    in the subfolder `run-<n>` unless it is given a folder of its own.
    """
    prepare_process("ddpjob.init")
    if precision not in models.PRECISIONS:
        raise Error(f"precision={precision!r} is unknown. Use one of {', '.join(models.PRECISIONS)}.")
    if strategy not in ("ddp", "fsdp", "data_parallel"):
        raise Error(f"strategy={strategy!r} is unknown. Use 'ddp', 'fsdp' or 'data_parallel'.")
    if strategy == "fsdp" and precision == "fp16":
        raise Error("strategy='fsdp' does not scale losses, which precision='fp16' needs. Use 'bf16' or 'fp32'.")
    if strategy == "data_parallel" and (workers := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise Error(
            f"strategy='data_parallel' is one process that uses all its GPUs, and this job has {workers} workers. "
            "Set nodes and workersPerNode to 1, or use strategy='ddp'."
        )
    settings = JobSettings.from_environment()
    if checkpoint_every_steps is not None:
        every = whole("checkpoint_every_steps", checkpoint_every_steps, 0)
        settings = dataclasses.replace(settings, checkpoint_every_steps=every)
    seed, known_trackers = whole("seed", seed, 0), followers.checked(trackers or ())
    if not dist.is_initialized():
        atexit.register(_leave_group, os.getpid())
    group = Group.join(settings.gpus_per_node, takes_all_gpus=strategy == "data_parallel")
    full_size = settings.full_nodes * group.local_size if settings.full_nodes else group.size
    session = Session("ddpjob.init", group, settings, output_dir, Cursor(seed, full_size), known_trackers)
    if session.cursor.seed != seed and group.is_main:
        session.log.warning("keeping this run's seed %d, and not %d", session.cursor.seed, seed)
    worker = Worker(session, precision, settings, shards=strategy == "fsdp")
    with contextlib.suppress(ImportError):
        import numpy  # noqa: F401  # so that it is seeded, even if the script imports it later
    worker.seed("init")
    return Run(worker)


def _leave_group(pid: int) -> None:
    if os.getpid() == pid and exits_cleanly() and dist.is_initialized():
        dist.destroy_process_group()


class Run:
    """One worker's view of a run. A collective call must be made by every rank, in the same order."""

    def __init__(self, worker: Worker) -> None:
        self.device = worker.session.group.device
        self.output_dir: Path = worker.session.shared_dir
        # It has the checkpoints, the metrics and the log. A later run of the script has a subfolder of `output_dir`.
        self.own_dir: Path = worker.session.output_dir
        self.log = worker.session.log
        self._act_as(worker)

    @property
    def step(self) -> int:
        """Finished steps. A step is finished when the loop asks for the next batch."""
        return self._trainer.session.cursor.step

    @property
    def stepped(self) -> bool:
        """False on a micro-batch that is not the last of its step."""
        return self._trainer.body.stepped

    def every(self, steps: int) -> bool:
        """True once in every `steps` steps: on the last micro-batch of steps n, 2n, and so on. Not collective."""
        return self.stepped and (self.step + (self._trainer.body.share is not None)) % whole("steps", steps, 1) == 0

    def prepare(
        self,
        *objects: Any,
        global_batch_size: int | None = None,
        train: bool = True,
        accumulate: bool = True,
        sharded: bool = False,
        sync_batch_norm: bool = False,
        ddp_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Makes models, optimizers, schedulers and loaders part of the run, and resumes them. Collective.

        Returns them in the same order, or the one object if there is one. `train=False` makes evaluation loaders.
        `sharded=True` says that each rank's loader holds its own part of the data, and is to be read whole.
        """
        prepared = self._trainer.prepare(
            *objects,
            global_batch_size=global_batch_size,
            train=train,
            accumulate=accumulate,
            sharded=sharded,
            sync_batch_norm=sync_batch_norm,
            ddp_kwargs=ddp_kwargs,
        )
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def register(self, name: str, item: Any) -> None:
        """Adds an object with `state_dict` and `load_state_dict` to the state, and resumes it. Collective."""
        self._trainer.register(name, item)

    def epochs(self, count: int) -> Rounds[int]:
        """Yields the epochs up to `count` that are still to do, and saves when they end. Collective."""
        return Rounds(functools.partial(self._trainer.loop.epochs, whole("the number of epochs", count, 0)))

    def steps(self, loader: TrainingLoader, count: int) -> Rounds[Any]:
        """Yields batches, through as many epochs as it takes, until `count` steps are done, and saves. Collective."""
        if not isinstance(loader, TrainingLoader):
            raise Error("run.steps needs the training loader that run.prepare returned.")
        return Rounds(functools.partial(self._trainer.loop.steps, loader, whole("the number of steps", count, 0)))

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **options: Any) -> None:
        """`loss.backward(**options)` for a mean loss, right under accumulation and mixed precision. Collective.

        The loss counts as a mean over the batch's samples. If it is a mean over something else, such as tokens,
        `weight` is how many of those this batch has. Then every rank must give one, in every batch.
        """
        self._trainer.body.backward(loss, weight, **options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips the whole step's gradient and returns its norm, or 0 on an earlier micro-batch.

        Collective only under FSDP.
        """
        return self._trainer.body.clip_grad_norm_(parameters, max_norm, norm_type)

    def report(self, /, **values: Any) -> None:
        """To the status, Prometheus, metrics.jsonl and the trackers. Never waits for the GPU. Not collective."""
        self._trainer.report(values)

    def gather(self, value: Any = _NO_PART, *more: torch.Tensor) -> Any:
        """All ranks' tensors, joined along the first dimension, or a list of all ranks' objects. Collective.

        `run.gather(*parts)` takes any number of tensors, so it also works on a rank that has had no batch.
        """
        return self._trainer.gather(*(() if value is _NO_PART else (value, *more)))

    def save(self, name: str | None = None) -> None:
        """Commits a checkpoint at the end of this step, or at once outside a loop. Rank 0's call counts.

        A named one is `checkpoints/<name>`. It replaces the last of that name, and is outside `keep`. It is
        collective only with sharded state.
        """
        self._trainer.save(name)

    def export(self, model: torch.nn.Module, path: str | os.PathLike[str], example: Any = None) -> Path:
        """Writes `.pt`, `.safetensors` or `.onnx`, and returns the path. A relative one is in the output folder.

        Rank 0 writes, and other ranks that call this wait for the file. Collective only under FSDP.
        """
        return self._trainer.export(model, path, example)

    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """The model as it was before `prepare` and `torch.compile`. Not collective."""
        return models.unwrap(model)

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """A context for work without steps: the hang rule waits `seconds` longer. Not collective."""
        return self._trainer.session.busy(seconds)

    def hogwild(self, train: Callable[[Any, int], object], model: torch.nn.Module, processes: int = 4) -> None:
        """Runs `train(model, index)` in several processes, on one CPU model in shared memory and without locks.

        In `train`, this run's calls are that process's own. Returns when all are done, and saves.
        """
        if not isinstance(self._trainer, Worker):
            refuse("hogwild")
        if self._trainer.mode.is_sharded:
            raise Error("run.hogwild shares one whole model between its processes. Leave out strategy='fsdp'.")
        supervise(self._trainer, train, model, whole("processes", processes, 1), self._act_as)

    def _act_as(self, trainer: Worker | Process) -> None:
        """Each Hogwild process takes the worker's place, in its own copy of this run."""
        self._trainer = trainer
        self.rank, self.world_size, self.is_main = trainer.rank, trainer.world_size, trainer.rank == 0
