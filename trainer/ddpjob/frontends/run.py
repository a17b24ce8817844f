"""The public interface of the library's own training loop: `ddpjob.init`, and the `Run` that it returns.

`Run` only checks arguments and passes each call on. The work is done in `loop/`, or in `hogwild/` for a Hogwild
process.
"""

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
    """Starts a run: joins the other workers, picks this worker's device, and gives every rank the same random state.

    Call it on every rank, before the script makes its model or its data. It sets up the process group, unless the
    script has done so. If the output folder holds an earlier state, the run resumes from it.

    A script may train several models in turn, as in a k-fold. Each further call ends the current run and starts
    another, in the subfolder `run-<n>` of the output folder unless it is given a folder of its own.

    Args:
        seed: The number, 0 or more, from which the random generators of torch, NumPy and `random` are seeded, and
            from which the order of the data follows. A resumed run keeps the seed that it began with.
        output_dir: The folder for checkpoints, metrics, the log and exports. `None` takes the job's output folder,
            which is the variable `DDPJOB_OUTPUT_DIR`. If that is not set, as under plain `python` or `torchrun`, each
            start gets a new folder under `ddpjob-runs/`, and so resumes nothing.
        checkpoint_every_steps: Writes a checkpoint every this many steps, in addition to those that are written by
            time. 0 writes none by steps. `None` takes the job's `checkpoint.everySteps`, or 0 outside a job.
        precision: With `"bf16"` or `"fp16"`, a prepared model runs its forward pass under autocast, and returns its
            outputs as float32. `"fp16"` also scales the loss, so the script must use `run.backward`. `"fp32"` uses no
            autocast.
        strategy: How the work is divided. `"ddp"` gives each worker a whole copy of the model. `"fsdp"` shards the
            model over the workers. It needs `run.backward`, and cannot be combined with `"fp16"`. `"data_parallel"` is
            for a single worker, which splits each batch over all its GPUs.
        trackers: Where the values of `run.report` go besides `metrics.jsonl`: `"tensorboard"`, `"wandb"` or both.
            The package of that name must be installed.

    Returns:
        The `Run`, through which the script makes all its other calls.

    Raises:
        Error: An argument is invalid, the output folder cannot be written, or the node has too few GPUs for its
            workers. Also if the previous run has not been used yet or is still in its loop, or if this process has
            called `ddpjob.protect`.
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
    """One worker's handle on a training run. `ddpjob.init` returns it.

    A script gives its objects to `prepare`, and then trains in a loop over `epochs` or `steps`. After a fault the
    script runs again from the top, the objects get their saved state back, and the loop carries on where it was.

    A **step** is one optimizer update over one **global batch**: the samples of all workers together. If the workers
    cannot take a global batch at once, they accumulate gradients. The loop's body then runs several times per step,
    each time on a **micro-batch**.

    A method that is marked **collective** must be called by every rank, in the same order.

    Attributes:
        rank: This worker's number among all workers, from 0. In a Hogwild process, that process's index.
        world_size: The number of workers that are training now. In a Hogwild process, the number of processes.
        is_main: Whether `rank` is 0.
    """

    def __init__(self, worker: Worker) -> None:
        self.device = worker.session.group.device
        """This worker's GPU, or the CPU. Prepared models and the batches of prepared loaders are on it already."""
        self.output_dir: Path = worker.session.shared_dir
        """The output folder, for the script's own files. A script's runs share it, unless `init` names another."""
        self.own_dir: Path = worker.session.output_dir
        """The folder with this run's checkpoints, metrics and log.

        It is `output_dir`, unless an earlier run of the script has used that. Then it is the subfolder `run-<n>`.
        """
        self.log = worker.session.log
        """A `logging.Logger` that writes to the console and to `train.log` in `own_dir`.

        Rank 0 logs from the level `INFO` up, and the other ranks from `WARNING` up.
        """
        self._act_as(worker)

    @property
    def step(self) -> int:
        """The number of steps that this run has finished, including those before a resume.

        A step is finished when the loop asks for the next batch. So this is 0 throughout the first step, even after
        `optimizer.step()`.
        """
        return self._trainer.session.cursor.step

    @property
    def stepped(self) -> bool:
        """Whether the current batch completes a step, so that `optimizer.step()` updates the weights.

        It is false only while gradients accumulate, on a micro-batch that is not the last of its step. Put code that
        must run once per step under `if run.stepped`.
        """
        return self._trainer.body.stepped

    def every(self, steps: int) -> bool:
        """Tells the loop's body when to do periodic work, as in `if run.every(100)`. Not collective.

        Args:
            steps: The length of the period in steps, 1 or more.

        Returns:
            True on the last micro-batch of step number `steps`, `2 * steps` and so on, where the first step is number
            1. Outside a batch, whether `run.step` is a multiple of `steps`.

        Raises:
            Error: `steps` is not a whole number of 1 or more.
        """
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
        """Sets up models, optimizers, schedulers and loaders for distributed training, and resumes them. Collective.

        A model is moved to `run.device` and wrapped for the run's strategy. A loader is replaced by one that gives this
        rank its part of each global batch, on `run.device`. Optimizers and schedulers are changed in place, so that
        they act once per step while gradients accumulate. From here on, ddpjob saves the state of all of them.

        The objects may come in one call or in several. A resume matches them with the saved ones by kind and order.

        Args:
            *objects: Models without a DDP wrapper, optimizers, schedulers and `DataLoader`s, in any order. `None` is
                returned as it is. Give any other object to `register`.
            global_batch_size: The samples in one step, over all workers, for the training loaders in this call. If the
                workers' batches add up to less, they accumulate gradients. `None` takes the loader's `batch_size` times
                the number of workers at the job's first start, and a resumed run keeps the global batch that it had.
            train: Whether the loaders in this call are for training. `False` makes evaluation loaders, whose batches
                count as no steps. Every rank must iterate such a loader, but some may get fewer batches, or none.
            accumulate: Whether gradients may be accumulated, to keep the global batch when the job has fewer workers.
                With `False`, a global batch that was not given follows the current number of workers. Use that for a
                loop that cannot accumulate, such as one with two optimizers.
            sharded: Whether each rank's loader holds its own part of the data. With `True`, each rank reads all of its
                loader, and a training loader needs a job with a fixed number of workers. With `False`, every rank must
                build the same loader over all the data. This has nothing to do with sharding a model.
            sync_batch_norm: Whether to convert the models' batch norm layers to `SyncBatchNorm`. That needs GPUs. On
                CPUs the layers stay as they are, and the log warns.
            ddp_kwargs: Keyword arguments for `DistributedDataParallel`, such as `find_unused_parameters`. `None` adds
                none. They have no effect with one worker, and `strategy="fsdp"` refuses them.

        Returns:
            The objects to use from now on: a tuple in the order given, or the object itself if there is only one.

        Raises:
            Error: An object is of another kind, is prepared already, or does not fit the saved state. Also if the
                ranks' datasets differ without `sharded=True`.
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
        """Adds an object of your own to the state that is saved, and restores it in a resumed run. Collective.

        Use it for what the loop changes and `prepare` does not take, such as a best score, an early stopper or an
        averaged model. A plain variable starts afresh after a fault. If the object differs between ranks, each rank
        gets its own state back, unless the object is too large to keep for each rank. The log then warns.

        Args:
            name: The name under which the object is saved, and by which a resume finds it again.
            item: Any object with `state_dict` and `load_state_dict`. It is restored in place.

        Raises:
            Error: The name is taken, the object lacks one of the two methods, or its state cannot be saved.
        """
        self._trainer.register(name, item)

    def epochs(self, count: int) -> Rounds[int]:
        """Loops over the epochs, as `range(count)` does, but starts where a resumed run left off. Collective.

        Read one prepared training loader in each epoch. After a resume, that loader starts at the first step that was
        not saved. An epoch that reads no loader counts as one step. A checkpoint is written when the loop ends.

        Loops over `epochs` and `steps` may follow one another, but cannot be nested.

        Args:
            count: The number of epochs in this loop, including those that were done before a resume.

        Yields:
            The number of each epoch that is still to do, counted from 0.

        Raises:
            Error: `count` is not a whole number of 0 or more, another loop of this run is still open, or one epoch
                reads two training loaders.
        """
        return Rounds(functools.partial(self._trainer.loop.epochs, whole("the number of epochs", count, 0)))

    def steps(self, loader: TrainingLoader, count: int) -> Rounds[Any]:
        """Loops over a loader's batches for a number of steps, and starts where a resumed run left off. Collective.

        When the loader runs out, the loop goes on with its next epoch. A checkpoint is written when the loop ends.

        Args:
            loader: A training loader that `prepare` has returned.
            count: The number of steps in this loop, including those that were done before a resume.

        Yields:
            This rank's batches, on `run.device`. While gradients accumulate, one step has several.

        Raises:
            Error: `loader` is not a prepared training loader, or gives no batch. Also if `count` is not a whole number
                of 0 or more, or if another loop of this run is still open.
        """
        if not isinstance(loader, TrainingLoader):
            raise Error("run.steps needs the training loader that run.prepare returned.")
        return Rounds(functools.partial(self._trainer.loop.steps, loader, whole("the number of steps", count, 0)))

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **options: Any) -> None:
        """Runs the backward pass, in place of `loss.backward()`. Collective.

        It scales the loss so that the step's gradient is that of the mean over the whole global batch, even if
        gradients accumulate or the ranks' batches differ in size. With `precision="fp16"` it also applies the loss
        scale. A plain `loss.backward()` is refused with `precision="fp16"`, with `strategy="fsdp"`, and in a job that
        accumulates gradients or may have to when it shrinks.

        Args:
            loss: The mean loss of this batch.
            weight: How many things the loss is a mean over, if those are not the batch's samples. For a mean over
                tokens, give `(labels != -100).sum()`. A weight of 0 leaves the batch out, even if its loss is NaN.
                If you give a weight, every rank must give one in every call, which costs one all-reduce of a single
                number per step. `None` weights the batch by its number of samples.
            **options: Passed on to `loss.backward`, such as `retain_graph=True`.

        Raises:
            Error: `weight` is not one number of 0 or more, or only some micro-batches of a step have one. Also if the
                script has changed the gradients between two micro-batches of a step.
        """
        self._trainer.body.backward(loss, weight, **options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips the gradient of the whole step, in place of `torch.nn.utils.clip_grad_norm_`.

        Call it between `backward` and `optimizer.step()`. While gradients accumulate, it acts only on the step's last
        micro-batch. With `precision="fp16"` it first takes the loss scale out of the gradients. It is collective only
        with `strategy="fsdp"`.

        Args:
            parameters: The parameters whose gradients are clipped together: an iterable of tensors, or one tensor.
            max_norm: The largest norm that the gradients may have afterwards.
            norm_type: The `p` of the p-norm. `float("inf")` takes the largest absolute value.

        Returns:
            The norm of the gradients before clipping, or 0 on a micro-batch that is not the last of its step.
        """
        return self._trainer.body.clip_grad_norm_(parameters, max_norm, norm_type)

    def report(self, /, **values: Any) -> None:
        """Records numbers for the current step, as in `run.report(loss=loss)`. Not collective.

        They go to the job's status, Prometheus, `metrics.jsonl` and the trackers that `init` was given. The file and
        the trackers get the last value that rank 0 reported in each step: nothing is averaged over the ranks. The call
        never waits for the GPU, so pass a tensor as it is, without `.item()`.

        Args:
            **values: Numbers or tensors of one element, by name. A run keeps up to 64 names, and drops further ones
                with a warning.

        Raises:
            Error: A value is not a single number, or a name is not printable or has more than 128 characters.
        """
        self._trainer.report(values)

    def gather(self, value: Any = _NO_PART, *more: torch.Tensor) -> Any:
        """Collects tensors or other objects from all ranks, and gives the result to every rank. Collective.

        To evaluate, keep each batch's tensor in a list, and call `run.gather(*parts)`. Unlike `torch.cat(parts)`, that
        also works on a rank whose list is empty because it has had no batch.

        Args:
            value: This rank's tensor, or any object that can be pickled. A rank with no tensor to give leaves it out.
            *more: Further tensors of this rank, which are joined to `value` along the first dimension.

        Returns:
            For tensors, one tensor without a gradient: those of all ranks, joined along the first dimension in rank
            order. Their lengths may differ, and a scalar counts as length 1. For another object, a list with each
            rank's.

        Raises:
            Error: There are several arguments, and not all are tensors.
        """
        return self._trainer.gather(*(() if value is _NO_PART else (value, *more)))

    def save(self, name: str | None = None) -> None:
        """Writes a checkpoint: at the end of the current step inside a loop, and at once outside one.

        Rank 0's call decides, so the other ranks may make the call or leave it out. The exception is sharded state, as
        under FSDP, where each rank writes its own part: there every rank must make a call that has a `name` or is
        outside a loop.

        Args:
            name: Saves to `checkpoints/<name>` in `own_dir`, and replaces an earlier checkpoint of that name. A named
                checkpoint does not count towards the job's `checkpoint.keep`, so newer ones do not push it out. Use up
                to 64 letters, digits, `.`, `_` and `-`. `None` writes an ordinary checkpoint. Each step gets only one
                of those, so give a name to keep a change that was made after the step was saved.

        Raises:
            Error: The name is not allowed. It must begin with a letter or a digit, and be neither `named` nor
                `step-...`. Also if one step is saved under more than 16 names.
        """
        self._trainer.save(name)

    def export(self, model: torch.nn.Module, path: str | os.PathLike[str], example: Any = None) -> Path:
        """Writes a model to a file for use outside ddpjob.

        Rank 0 writes the file, and any other rank that makes the call waits for it. It is collective only with
        `strategy="fsdp"`. An earlier file at that path stays until the new one is complete.

        A resumed script may pass a call again that it made between two loops before the fault. That call writes
        nothing, since the file already has the weights of that time.

        Args:
            model: The model, with or without the wrappers of `prepare` and `torch.compile`.
            path: The file to write. A relative path starts in `output_dir`. The suffix chooses the format: `.pt`,
                `.pth` or `.safetensors` for the state dict, or `.onnx` for the traced model.
            example: One batch of the model's inputs, with which an ONNX export traces it: a tensor, a tuple of
                positional arguments or a dict of keyword arguments. The batch size stays variable if the example has
                two samples or more. The other formats ignore it, so `None` will do for them.

        Returns:
            The file's absolute path.

        Raises:
            Error: The suffix is unknown, or the file cannot be written. For ONNX, also if `example` or the packages
                `onnx` and `onnxscript` are missing, or with `strategy="fsdp"`.
        """
        return self._trainer.export(model, path, example)

    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """Takes the wrappers of `prepare` and `torch.compile` off a model. Not collective.

        Args:
            model: A model with or without those wrappers.

        Returns:
            The module inside them. It is no copy, so it has the weights that are being trained.
        """
        return models.unwrap(model)

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Announces long work without batches, as in `with run.busy(600):`, so that it is not taken for a hang.

        A job that makes no progress for `hangTimeoutSeconds` is restarted. Inside the `with` block it gets more time.
        Not collective.

        Args:
            seconds: How many seconds the block may take, on top of `hangTimeoutSeconds`.

        Returns:
            A context manager. The extra time ends with its block.
        """
        return self._trainer.session.busy(seconds)

    def hogwild(self, train: Callable[[Any, int], object], model: torch.nn.Module, processes: int = 4) -> None:
        """Trains one CPU model in several processes, which update it in shared memory without locks (Hogwild).

        It returns when all processes are done, and writes a checkpoint. A process that dies is restarted. The processes
        race each other, so no two runs give the same result.

        Inside `train`, this `Run` stands for the one process: `rank` is its index, `step` counts its own steps, and a
        loader that it prepares gives it its share of each epoch. It cannot call `gather`, `export` or `hogwild`, and
        `prepare` takes no option but `train`.

        Args:
            train: The function that each process runs, as `train(model, index)`, with `index` counted from 0. It makes
                its own optimizer. What it returns is ignored.
            model: The model that the processes share. It need not be prepared.
            processes: How many processes to start, from 1 to 256. A resumed run needs the same number.

        Raises:
            Error: The job has several workers, or uses a GPU, half precision or `strategy="fsdp"`.
            RuntimeError: A process has died three times in a row without getting further.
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
