"""`ddpjob.init` and the `Run` that it returns."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ddpjob.errors import Error, whole
from ddpjob.frontends import hogwild
from ddpjob.frontends.loop import export, models, seeds
from ddpjob.frontends.loop.data.loaders import EvaluationLoader, TrainingLoader
from ddpjob.frontends.loop.loop import Loop, Rounds
from ddpjob.frontends.loop.stepper import Stepper
from ddpjob.session import output, resume
from ddpjob.session.group import Group
from ddpjob.session.keeper import Host
from ddpjob.session.registry import Registry
from ddpjob.session.reports import Reports
from ddpjob.session.saver import Saver
from ddpjob.session.stopwatch import Stopwatch
from ddpjob.snapshots.committer import Volume
from ddpjob.state.capture import Cursor
from ddpjob.storage.store import Store
from ddpjob.trackers import followers
from ddpjob.trackers.recorder import Recording
from ddpjob.wire.last_words import LastWords
from ddpjob.wire.settings import JobSettings

# An interpreter with torch takes a while to end, and that is no hang.
_EXIT_SECONDS = 30
_started = False


def init(
    seed: int = 0,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    checkpoint_every_steps: int | None = None,
    precision: Literal["fp32", "bf16", "fp16"] = "fp32",
    strategy: Literal["ddp", "data_parallel"] = "ddp",
    trackers: Iterable[Literal["tensorboard", "wandb"]] = (),
) -> "Run":
    """Joins the other workers, picks the device, and gives every rank the same random state. Collective.

    A job supplies `output_dir` and `checkpoint_every_steps`. Outside one, the output goes to a new folder under
    `ddpjob-runs/`, and a given `output_dir` resumes what it holds.
    """
    global _started
    if _started:
        raise Error("ddpjob.init was called before in this process. Keep the run that it returned, and use that.")
    LastWords().speak_when_uncaught()
    if precision not in models.PRECISIONS:
        raise Error(f"precision={precision!r} is unknown. Use one of {', '.join(models.PRECISIONS)}.")
    if strategy not in ("ddp", "data_parallel"):
        raise Error(f"strategy={strategy!r} is unknown. Use 'ddp' or 'data_parallel'.")
    if strategy == "data_parallel" and (workers := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise Error(
            f"strategy='data_parallel' is one process that uses all its GPUs, and this job has {workers} workers. "
            "Set nodes and workersPerNode to 1, or use strategy='ddp'."
        )
    settings = JobSettings.from_environment()
    if checkpoint_every_steps is not None:
        every = whole("checkpoint_every_steps", checkpoint_every_steps, 0)
        settings = dataclasses.replace(settings, checkpoint_every_steps=every)
    run = Run(whole("seed", seed, 0), output_dir, precision, strategy, followers.checked(trackers or ()), settings)
    _started = True
    return run


class Run:
    """One worker's view of a run. A collective call must be made by every rank, in the same order."""

    def __init__(
        self,
        seed: int,
        output_dir: str | os.PathLike[str] | None,
        precision: str,
        strategy: str,
        trackers: list[str],
        settings: JobSettings,
    ) -> None:
        self._owns_group = not dist.is_initialized()
        group = self._group = Group.join(settings.gpus_per_node, takes_all_gpus=strategy == "data_parallel")
        self.rank, self.world_size, self.device, self.is_main = group.rank, group.size, group.device, group.is_main
        self.output_dir: Path = group.decide(0, lambda: output.make_folder(output_dir or settings.output_dir))
        self.log = output.make_log(group.rank, self.output_dir)
        if self.is_main and settings.output_dir is None:
            self.log.info("the output folder is %s", self.output_dir)
        elif self.is_main and not self.output_dir.is_relative_to(settings.output_dir or ""):
            self.log.warning("output_dir=%s is used, and not the job's own %s", self.output_dir, settings.output_dir)

        volume = Volume(Store(self.output_dir, settings.checkpoint_keep), self.log.warning)
        self._host = Host(group.rank, volume)
        stored = resume.find(group, self._host.slots, volume.store, self.log)
        full_size = settings.full_nodes * group.local_size if settings.full_nodes else group.size
        self._min_size = min(group.size, settings.min_nodes * group.local_size if settings.min_nodes else group.size)
        self._cursor = stored.cursor if stored else Cursor(seed, full_size)
        self._init_from = None if stored else settings.init_from
        if stored:
            self.log.info("resuming at step %d from %s", self.step, stored.origin)
            if self._cursor.seed != seed and self.is_main:
                self.log.warning("keeping this run's seed %d, and not %d", self._cursor.seed, seed)

        self._stopwatch = Stopwatch(self._host.board, self.device, settings.furthest_step)
        self._mode = models.Mode(self.device.type, models.PRECISIONS[precision], self._stopwatch.own_time)
        self._registry = Registry(self._cursor, stored, self.log)
        self._stepper = Stepper(self._mode, self.log)
        if self._stepper.scaler is not None:
            self._registry.add("scaler", self._stepper.scaler)
        self._reports = Reports(self._host, self.device, group.rank in (0, group.local_size), self.log)
        if self.is_main:
            carried = stored.lines if stored else ""
            recording = Recording(str(self.output_dir), self.step, carried, trackers, sys.executable, dict(os.environ))
            self._reports.pipe = self._host.record(recording)
        self._saver = Saver(
            group, self._host, volume, self._registry, self._cursor, settings, self._reports, self._stopwatch, self.log
        )
        self._loop = Loop(
            group,
            self._host,
            self._cursor,
            self._registry,
            self._saver,
            self._stepper,
            self._mode,
            self._reports,
            self._stopwatch,
            self.log,
        )
        with contextlib.suppress(ImportError):
            import numpy  # noqa: F401  # so that it is seeded, even if the script imports it later
        seeds.seed_all(group.devices, self._cursor.seed, "init")
        atexit.register(self._close, os.getpid())

    @property
    def step(self) -> int:
        """Finished steps. A step is finished when the loop asks for the next batch."""
        return self._cursor.step

    @property
    def stepped(self) -> bool:
        """False on a micro-batch that is not the last of its step."""
        return self._stepper.stepped

    def every(self, steps: int) -> bool:
        """True once in every `steps` steps: on the last micro-batch of steps n, 2n, and so on. Not collective."""
        return self.stepped and (self.step + (self._stepper.share is not None)) % whole("steps", steps, 1) == 0

    def prepare(
        self,
        *objects: Any,
        global_batch_size: int | None = None,
        train: bool = True,
        accumulate: bool = True,
        sync_batch_norm: bool = False,
        ddp_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Makes models, optimizers, schedulers and loaders part of the run, and resumes them. Collective.

        Returns them in the same order, or the one object if there is one. `train=False` makes evaluation loaders.
        """
        if global_batch_size is not None:
            global_batch_size = whole("global_batch_size", global_batch_size, 1)
        if not isinstance(accumulate, bool):
            raise Error(f"accumulate={accumulate!r} must be True or False. Use global_batch_size to set the amount.")
        prepared = list(objects)
        # Models first, since an optimizer's state is loaded onto its parameters' device.
        for index in sorted(range(len(objects)), key=lambda index: not isinstance(objects[index], torch.nn.Module)):
            item = objects[index]
            if isinstance(item, torch.nn.Module):
                prepared[index] = self._prepare_model(item, sync_batch_norm, ddp_kwargs or {})
            elif isinstance(item, Optimizer):
                self._stepper.adopt_optimizer(item)
                self._registry.add("optimizer", item)
            elif isinstance(item, DataLoader) and not train:
                prepared[index] = EvaluationLoader(item, self._group, self._loop.evaluation_pass)
            elif isinstance(item, DataLoader):
                sizes = self._cursor.full_size, self._min_size
                prepared[index] = TrainingLoader(
                    item, self._group, self._loop.training_pass, global_batch_size, accumulate, sizes, self.log
                )
                self._registry.add("loader", prepared[index])
            elif all(hasattr(item, name) for name in ("optimizer", "step", "state_dict", "load_state_dict")):
                self._stepper.adopt_scheduler(item)
                self._registry.add("scheduler", item)
            elif item is not None:
                raise Error(
                    f"run.prepare takes models, optimizers, schedulers and DataLoaders, and got a "
                    f"{type(item).__name__}. Anything else with a state_dict goes to run.register."
                )
        self._stepper.move_optimizer_state()
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def register(self, name: str, item: Any) -> None:
        """Adds an object with `state_dict` and `load_state_dict` to the state, and resumes it. Collective."""
        self._registry.add("registered", item, name)

    def epochs(self, count: int) -> Rounds[int]:
        """Yields the epochs up to `count` that are still to do, and saves when they end. Collective."""
        return Rounds(functools.partial(self._loop.epochs, whole("the number of epochs", count, 0)))

    def steps(self, loader: TrainingLoader, count: int) -> Rounds[Any]:
        """Yields batches, through as many epochs as it takes, until `count` steps are done, and saves. Collective."""
        if not isinstance(loader, TrainingLoader):
            raise Error("run.steps needs the training loader that run.prepare returned.")
        return Rounds(functools.partial(self._loop.steps, loader, whole("the number of steps", count, 0)))

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)` for a mean loss, right under accumulation and mixed precision. Collective."""
        self._stepper.backward(loss, **options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips the whole step's gradient and returns its norm, or 0 on an earlier micro-batch. Not collective."""
        return self._stepper.clip_grad_norm_(parameters, max_norm, norm_type)

    def report(self, /, **values: Any) -> None:
        """To the status, Prometheus, metrics.jsonl and the trackers. Never waits for the GPU. Not collective."""
        if self._stepper.share is None or self._stepper.share.weight or self._mode.evaluating:
            self._reports.add(values)

    def gather(self, value: Any) -> Any:
        """All ranks' tensors, joined along the first dimension, or a list of all ranks' objects. Collective."""
        self._host.board.note_progress()
        if not isinstance(value, torch.Tensor):
            return self._group.exchange(value)
        # A clone, since a pickled view would carry all of its storage along.
        parts = self._group.exchange(torch.atleast_1d(value.detach().cpu().clone()))
        return torch.cat([part for part in parts if len(part)] or parts[:1]).to(value.device)

    def save(self, name: str | None = None) -> None:
        """Commits a checkpoint at the end of this step, or at once outside a loop. Rank 0's call counts.

        A named one is `checkpoints/<name>`. It replaces the last of that name, and is outside `keep`. Not collective.
        """
        if self._registry.is_resuming:  # an earlier attempt has done this, with the state of that time
            return
        if not self._loop.running and name is None and sys.exc_info()[0] is not None:
            self.log.warning("run.save does nothing while an exception is handled: a step may be half done")
            return
        self._saver.request(name)
        if not self._loop.running:
            self._group.main_first(f"save {name} {self.step}", lambda: self._saver.save_and_wait(at_loop_end=False))

    def export(self, model: torch.nn.Module, path: str | os.PathLike[str], example: Any = None) -> Path:
        """Writes `.pt`, `.safetensors` or `.onnx`, and returns the path. A relative one is in the output folder.

        Rank 0 writes, and other ranks that call this wait for the file. Not collective.
        """
        target = self.output_dir / path
        export.check(target, example)
        if self._loop.has_skipped_a_loop:  # an earlier attempt has exported the weights of that time
            return target
        with self.busy(3600):
            self._group.main_first(
                f"export {target} {self.step}", lambda: export.write(self.unwrap(model), target, example, self.device)
            )
        return target

    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """The model as it was before `prepare` and `torch.compile`. Not collective."""
        return models.unwrap(model)

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """A context for work without steps: the hang rule waits `seconds` longer. Not collective."""
        return self._host.board.busy(seconds)

    def hogwild(self, train: Callable[[Any, int], object], model: torch.nn.Module, processes: int = 4) -> None:
        """Runs `train(model, index)` in several processes, on one CPU model in shared memory and without locks.

        In `train`, this run's calls are that process's own. Returns when all are done, and saves.
        """
        count = whole("processes", processes, 1)
        hogwild.refuse_unless_possible(self._group, self._mode, train, model, count)
        bare = self.unwrap(model)
        if not any(bare is known for known in self._registry.objects.values()):
            self._prepare_model(model, False, {})
        seats = hogwild.Seats(count)
        self._registry.add("hogwild", seats)
        threads = max(1, torch.get_num_threads() // count)

        def work(seat: hogwild.Seat, supervisor: Connection) -> None:
            torch.set_num_threads(threads)
            process = hogwild.Process(seat, count, self._cursor.seed, self._group, supervisor)
            self.rank, self.world_size, self.is_main, self._cursor = seat.index, count, seat.index == 0, process.cursor
            vars(self).update(process.calls())
            process.run(lambda: train(model, seat.index))

        bare.zero_grad()  # or gradients would be shared too
        bare.share_memory()
        board = self._host.board
        self._loop.follow(hogwild.Supervisor(seats, work, board, self._reports.add, self.save, self.log).steps())

    def _prepare_model(self, model: torch.nn.Module, sync_batch_norm: bool, ddp_kwargs: Mapping[str, Any]) -> Any:
        if sync_batch_norm and len(self._group.devices) > 1:
            raise Error("strategy='data_parallel' cannot synchronize batch norm. Use strategy='ddp' for that.")
        model = models.place(model, self.device, sync_batch_norm, self.log)
        if (source := self._init_from) and not self._registry.count("model"):
            models.start_from(source, model, self._group)
            self.log.info("starting from the weights in %s", source)
        self._registry.add("model", model)
        if self._registry.restores_at_once:
            ddp_kwargs = {**models.options_when_restored(model), **ddp_kwargs}
        self._stepper.models.append(models.wrap(model, self._group, self._mode, ddp_kwargs, self.log))
        return self._stepper.models[-1]

    def _close(self, pid: int) -> None:
        if os.getpid() != pid:  # a fork of the script
            return
        self._loop.closed = True
        self._host.board.allow(_EXIT_SECONDS)
        clean_exit = not hasattr(sys, "last_value")
        if clean_exit:
            self._stopwatch.work()
            self._reports.end_step(self.step)
        self._saver.close(clean_exit)
        self._reports.close(clean_exit)
        self._host.close()
        if clean_exit and self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
