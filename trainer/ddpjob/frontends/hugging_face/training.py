"""Follows one `Trainer.train()`, and steers it to the place where a resume begins.

Wrappers around `Trainer`'s methods report its epochs, batches and steps to a `Call`, which does the saving. `Trainer`
works out its first epoch and batch from a checkpoint's step. So to resume, we show it an empty checkpoint with the step
that leads to the right place, and keep it from loading or skipping anything itself.
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ddpjob.errors import Error
from ddpjob.frontends.calls import script
from ddpjob.frontends.calls.call import Call, Fetching, Stage
from ddpjob.frontends.calls.patches import Patches
from ddpjob.frontends.calls.trained import Trained
from ddpjob.frontends.hugging_face.trainer_state import TrainerState

Method = Callable[..., Any]

# Trainer's callbacks that only show or send something. They belong to one process, and start afresh in the next.
_SHOWING = ("transformers.integrations", "transformers.utils.notebook", "transformers.trainer_jit_checkpoint")
_CLOSED_AT_END = ("ProgressCallback", "TensorBoardCallback")
_SKIPPED = frozenset(f"trainer.{name}" for name in ("train_dataset", "eval_dataset", "_eval_dataloaders", "_tr_loss"))


class _FinishedBefore(Exception):
    """Leaves Trainer's loop before its first epoch."""


class Training(Patches):
    def __init__(self, module: ModuleType, trainer: Any, call: Call) -> None:
        """`module` is `transformers.trainer`."""
        super().__init__()
        self._module, self._trainer, self._call = module, trainer, call
        self._state = TrainerState(trainer, call.has_other_size)
        self._steps_per_epoch, self._epoch = 1, -1
        self._steering = self.enter_context(Patches())
        handler = trainer.callback_handler
        self.wrap(trainer, "_inner_training_loop", self._loop)
        self.wrap(trainer, "set_initial_training_values", self._note_lengths)
        self.wrap(trainer, "get_batch_samples", self._get_batches)
        self.wrap(trainer, "_maybe_log_save_evaluate", self._after_step_or_epoch)
        self.wrap(trainer, "_load_best_model", self._load_best_model)
        if hasattr(trainer, "get_resumed_dataloader"):
            self.wrap(trainer, "get_resumed_dataloader", self._skip_batches)
        else:
            self.wrap(module, "skip_first_batches", self._skip_batches)
        self.wrap(handler, "on_train_begin", self._on_train_begin)
        self.wrap(handler, "on_epoch_begin", self._on_epoch_begin)
        self.wrap(handler, "on_step_end", _preceded_by(call.step_done))
        self.wrap(handler, "on_prediction_step", _preceded_by(call.allow_time))
        self.wrap(handler, "on_epoch_end", _preceded_by(call.allow_time))
        self.wrap(handler, "on_save", _preceded_by(call.note_own_checkpoint))
        self.wrap(handler, "on_log", self._on_log)

    def _loop(self, original: Method, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if self._call.stage is Stage.SEEKING:
            options["resume_from_checkpoint"] = self._steer()
        with contextlib.suppress(_FinishedBefore):
            return original(*arguments, **options)
        result = self._module.TrainOutput(*json.loads(self._call.load_end()))
        # The other callbacks have done their part before the state was saved.
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__name__ in _CLOSED_AT_END:
                callback.on_train_end(trainer.args, trainer.state, trainer.control)
        if trainer.neftune_noise_alpha is not None:
            trainer.neftune_hook_handle.remove()
        return result

    def _steer(self) -> str:
        """Returns the empty checkpoint."""
        trainer, steering = self._trainer, self._steering
        folder = steering.enter_context(tempfile.TemporaryDirectory())
        Path(folder, self._module.TRAINER_STATE_NAME).touch()
        steering.wrap(self._module.TrainerState, "load_from_json", self._state_at_goal)
        steering.silence(trainer, "_load_optimizer_and_scheduler", "_load_scaler", "_load_callback_state")
        steering.silence(trainer, "_load_from_checkpoint")  # which it calls this late only under FSDP
        self.silence(trainer, "_load_rng_state")
        self.callback(setattr, trainer.args, "ignore_data_skip", trainer.args.ignore_data_skip)
        trainer.args.ignore_data_skip = False
        return folder

    def _note_lengths(self, original: Method, *arguments: Any, **options: Any) -> Any:
        lengths = original(*arguments, **options)
        self._steps_per_epoch = lengths[1]
        return lengths

    def _state_at_goal(self, *_: Any) -> Any:
        call, state, accumulation = self._call, self._trainer.state, self._trainer.args.gradient_accumulation_steps
        assert call.stored is not None
        self._state.skipped = 0 if call.has_other_size else call.stored["framework"]["skipped"]
        if call.has_other_size:  # as Trainer does by itself, so that the schedule ends with the last epoch
            epoch, steps = divmod(min(call.stored["step"], state.max_steps - 1), self._steps_per_epoch)
            call.goal = epoch, steps * accumulation
        epoch, index = call.goal
        state.global_step = epoch * self._steps_per_epoch + (self._state.skipped + index) // accumulation
        return state

    def _on_train_begin(self, original: Method, *arguments: Any) -> Any:
        trainer, call = self._trainer, self._call
        self._steering.close()
        self._epoch = trainer.state.global_step // self._steps_per_epoch - 1
        self._state.loop_frame = _frame_of("_inner_training_loop")
        if call.stored is not None:
            trainer.state.global_step = 0  # what the callbacks saw here in the first attempt
            self._state.prepare_for(call.stored["framework"])
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        call.attach(self._state, Trained(trainer.model, trainer.model_wrapped, [optimizer]), self._roots(), _SKIPPED)
        call.count_from(trainer.state.global_step, trainer.state.max_steps)
        control = original(*arguments)
        if call.stage is Stage.FINISHED:
            raise _FinishedBefore
        return control

    def _roots(self) -> dict[str, Any]:
        trainer = self._trainer
        roots = {"trainer": trainer, "args": trainer.args, "scaler": {"state": trainer.accelerator.scaler}}
        for callback in trainer.callback_handler.callbacks:
            name = type(callback).__name__
            if name != "ProgressCallback" and not type(callback).__module__.startswith(_SHOWING):
                roots[name + "'" * sum(each.rstrip("'") == name for each in roots)] = callback
        return {**roots, "script": script.script_variables()}

    def _on_epoch_begin(self, original: Method, *arguments: Any) -> Any:
        trainer, call = self._trainer, self._call
        self._epoch += 1
        if call.stage is Stage.SEEKING and call.stored is not None:
            # A callback that goes by the epoch or the step sets up what it has set up before.
            trainer.state.epoch, trainer.state.global_step = call.stored["framework"]["epoch_began_at"]
        elif call.stage is not Stage.NEW:
            self._state.skipped = 0
        self._state.epoch_began_at = [trainer.state.epoch, trainer.state.global_step]
        control = original(*arguments)
        call.begin_epoch(self._epoch, [trainer.callback_handler.train_dataloader])
        return control

    def _skip_batches(self, original: Method, loader: Any, count: int) -> Any:
        """Only those that Trainer's own resume has skipped. The call finds the rest of the way."""
        if self._call.stage is not Stage.SEEKING:
            self._state.skipped = count
        return original(loader, self._state.skipped) if self._state.skipped else loader

    def _get_batches(self, original: Method, items: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        return original(Fetching(self._call, items), *arguments, **options)

    def _after_step_or_epoch(self, original: Method, loss: Any, norm: Any, *arguments: Any, **options: Any) -> None:
        """An epoch's log repeats two values of its last step, which may have been in an earlier attempt."""
        if options.get("learning_rate") is not None:
            self._state.last_step = [norm, options["learning_rate"]]
        elif self._state.last_step and self._call.stored is not None:
            norm, options["learning_rate"] = self._state.last_step
        if not (self._trainer.control.should_evaluate or self._trainer.control.should_save):
            self._call.expect_step()  # logging gathers the loss of all ranks
        original(loss, norm, *arguments, **options)
        self._call.allow_time()

    def _on_log(self, original: Method, args: Any, state: Any, control: Any, logs: dict[str, Any]) -> Any:
        self._call.report(logs)
        self._call.allow_time()
        return original(args, state, control, logs)

    def _load_best_model(self, original: Method) -> None:
        best = self._trainer.state.best_model_checkpoint
        if self._call.stored is not None and self._trainer.args.should_save and not Path(best).is_dir():
            raise Error(
                f"the best checkpoint, {best}, is gone since the job was interrupted, so load_best_model_at_end cannot "
                "load it. Put output_dir where it outlives a pod, such as under $DDPJOB_OUTPUT_DIR."
            )
        original()
        self._call.share_loaded(self._trainer.model)


def _preceded_by(action: Callable[[], None]) -> Method:
    def wrapper(original: Method, *arguments: Any, **options: Any) -> Any:
        action()
        return original(*arguments, **options)

    return wrapper


def _frame_of(function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame
