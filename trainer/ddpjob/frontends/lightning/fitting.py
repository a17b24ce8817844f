"""Follows the loop of one `fit()`, and steers it to the place where a resume begins.

Wrappers around Lightning's methods report its epochs, batches and steps to a `Call`, which does the saving. A resume
goes back to the moments at which Lightning made its loaders and began the epoch, and lets Lightning do both again. The
`Call` then finds the batch, and only there restores the whole state.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from ddpjob.frontends.calls.attributes import StoredAttributes
from ddpjob.frontends.calls.call import Call, Fetching, Stage
from ddpjob.frontends.calls.patches import Patches
from ddpjob.frontends.calls.trained import Trained
from ddpjob.frontends.lightning import logged, parts, progress
from ddpjob.frontends.lightning.checkpoint_files import CheckpointFiles
from ddpjob.frontends.lightning.steps import Steps
from ddpjob.state import randomness

Method = Callable[..., Any]

# A mark leaves out larger attributes.
_MARKED_BYTES = 2**16


class Outset(TypedDict):
    """How the call began in its first attempt."""

    # Of the checkpoint that Lightning has loaded.
    path: str | None
    progress: str
    settings: dict[str, str]
    first_step: int
    # Among the calls that have trained into this output folder.
    index: int


class _Mark(TypedDict):
    """What the script's hooks may go by."""

    progress: str
    latest: dict[str, Any]
    attributes: StoredAttributes
    random: dict[str, str]


class Fitting(Patches):
    def __init__(self, trainer: Any, call: Call, files: CheckpointFiles, outset: Outset) -> None:
        super().__init__()
        self._trainer, self._call, self._files, self._outset = trainer, call, files, outset
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._val_loop = self._epoch_loop.val_loop
        # Of the latest `train` loaders, `validation` loaders and `epoch`, oldest first.
        self._marks: dict[str, _Mark] = dict(call.stored["framework"]["marks"]) if call.stored else {}
        self._has_ended = False
        self._steering = self.enter_context(Patches())
        self._steps = self.enter_context(Steps(trainer, call))
        trained = Trained(trainer.lightning_module, trainer.strategy.model, trainer.optimizers)
        call.attach(self, trained, *parts.watched(trainer))
        if setting := _clock_setting(trainer):
            call.admit(f"{setting} goes by the clock, so a fault changes the step at which it acts")

    def begin(self, on_run_start: Method) -> None:
        """In place of the hooks for the start of training."""
        call = self._call
        if call.stored is not None:  # the first attempt has logged what the hooks log now
            for logger in self._trainer.loggers:
                self._steering.silence(logger, "log_metrics")
        on_run_start()
        if call.stored is not None:
            self._retrace()
        if call.stage is Stage.FINISHED:
            call.load_end()
            self._files.stand_in_for_replaced()
        self.wrap(self._fit_loop, "on_advance_start", self._begin_epoch)
        self.wrap(self._fit_loop, "on_advance_end", self._with_time)
        self.wrap(self._fit_loop, "on_run_end", self._end)
        self.wrap(self._epoch_loop, "on_run_start", self._begin_batches)
        self.wrap(self._epoch_loop, "advance", self._advance)
        self.wrap(self._val_loop, "setup_data", self._set_up_validation)
        self.wrap(self._val_loop, "_evaluation_step", self._with_time)
        self.wrap(self._trainer._logger_connector, "log_metrics", self._log)

    def loaders(self) -> Mapping[str, Any]:
        return {
            f"{name} {number}": loader
            for name, loop in (("train", self._fit_loop), ("validation", self._val_loop))
            if loop._combined_loader is not None
            for number, loader in enumerate(loop._combined_loader.flattened)
            if hasattr(loader, "__dict__")  # a plain list of batches has no state
        }

    def read(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "outset": self._outset,
            "marks": self._marks,
            "progress": progress.read(trainer),
            "latest": logged.read_latest(trainer),
            "sums": logged.read_sums(trainer),
            "gradients": None if self._has_ended else self._steps.read_gradients(),
            "files": self._files.touched,
            "batches": trainer.num_training_batches,
            "workers": trainer.world_size,
        }

    def write(self, state: dict[str, Any]) -> None:
        trainer, call = self._trainer, self._call
        self._steering.close()
        progress.write(trainer, state["progress"], call.has_other_size)
        logged.write_latest(trainer, state["latest"])
        self._steps.write_gradients(state["gradients"])
        self._files.touched = dict(state["files"])
        if not call.has_other_size:
            if lost := logged.write_sums(trainer, state["sums"]):
                call.admit(f"a resume could not restore the epoch's sums of {', '.join(lost)}")
        elif call.stage is Stage.SEEKING:
            progress.move_to_batch(trainer, call.goal[1])

    def _mark(self, *names: str) -> None:
        trainer, attributes = self._trainer, self._call.attributes
        if self._call.stage in (Stage.NEW, Stage.TRAINING):
            mark = _Mark(
                progress=progress.read(trainer),
                latest=logged.read_latest(trainer),
                attributes=attributes.read(_MARKED_BYTES),
                random=randomness.read(),
            )
            self._marks = {name: each for name, each in self._marks.items() if name not in names}
            self._marks |= dict.fromkeys(names, mark)

    def _go_to(self, mark: _Mark) -> None:
        trainer, call = self._trainer, self._call
        progress.write(trainer, mark["progress"], call.has_other_size)
        logged.write_latest(trainer, mark["latest"])
        call.attributes.write(mark["attributes"])
        if not call.has_other_size:  # a new rank must not draw what rank 0 draws
            randomness.write(mark["random"])

    def _retrace(self) -> None:
        trainer = self._trainer
        for name, mark in self._marks.items():
            if name == "train":
                self._go_to(mark)
                self._fit_loop.setup_data()
            elif name == "validation":
                self._go_to(mark)
                trainer.validating = True
                self._val_loop.setup_data()
                trainer.training = True
        if self._call.stage is Stage.SEEKING:
            self._go_to(self._marks["epoch"])
            self._epoch_loop._restarting &= not self._call.has_other_size

    def _begin_epoch(self, original: Method) -> None:
        self._mark(*["train"] * bool(self._fit_loop._should_reload_train_dl), "epoch")
        original()

    def _set_up_validation(self, original: Method) -> None:
        self._call.allow_time()
        if self._val_loop._combined_loader is None or self._val_loop._should_reload_val_dl:
            self._mark("validation")
        original()

    def _begin_batches(self, original: Method, fetcher: Any) -> None:
        trainer, call = self._trainer, self._call
        if call.stage is Stage.SEEKING and call.has_other_size and call.stored is not None:
            call.goal = call.goal[0], self._at_same_share(call.goal[1], call.stored["framework"])
        call.begin_epoch(trainer.current_epoch, self._fit_loop._combined_loader.flattened)
        original(fetcher)

    def _at_same_share(self, index: int, stored: dict[str, Any]) -> int:
        trainer, batches = self._trainer, self._trainer.num_training_batches
        has_length = max(batches, stored["batches"]) < float("inf")
        index = index * batches // stored["batches"] if has_length else index * stored["workers"] // trainer.world_size
        return int(index - index % trainer.accumulate_grad_batches)

    def _advance(self, original: Method, fetcher: Any) -> None:
        if self._call.stage is Stage.SEEKING:  # after its own checkpoint, Lightning may validate before the first batch
            self._epoch_loop._restarting = False
        logged.write_waiting_rows(self._trainer)
        self._call.expect_step()  # Lightning talks to the other ranks before it fetches
        original(Fetching(self._call, fetcher))
        self._call.allow_time()

    def _with_time(self, original: Method, *arguments: Any, **options: Any) -> Any:
        self._call.allow_time()
        return original(*arguments, **options)

    def _log(self, original: Method, metrics: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        self._call.report(metrics)
        original(metrics, *arguments, **options)

    def _end(self, original: Method) -> None:
        """Before the hooks for the end of training. A restarted script runs them again, like those of the start."""
        call, self._has_ended = self._call, True
        package = type(self._fit_loop).__module__.partition(".loops")[0]
        end_processes = sys.modules[f"{package}.utilities.combined_loader"]._shutdown_workers_and_reset_iterator
        for loop in (self._fit_loop, self._val_loop):  # as Lightning is about to
            for loader in getattr(loop._combined_loader, "flattened", ()):
                end_processes(loader)
        call.note_processes_ended()
        if call.stored is not None and call.stage is Stage.TRAINING and (best := self._files.missing_best()):
            call.admit(
                f"the best checkpoint, {best}, is gone since the job was interrupted. Put ModelCheckpoint's folder "
                "where it outlives a pod, such as under $DDPJOB_OUTPUT_DIR"
            )
        call.end(None)
        call.allow_time()
        original()


def _clock_setting(trainer: Any) -> str | None:
    callbacks = trainer.callbacks
    used = {
        "max_time": any(parts.is_a(each, "Timer") and each._duration is not None for each in callbacks),
        "val_check_interval": getattr(trainer, "_val_check_time_interval", None) is not None,
        "train_time_interval": any(getattr(each, "_train_time_interval", None) is not None for each in callbacks),
    }
    return next((name for name, is_used in used.items() if is_used), None)
