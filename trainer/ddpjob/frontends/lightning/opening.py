"""Handles the start of one `fit()`, up to the point where `fitting.py` takes over.

Once Lightning has set up the process group, this module looks for a stored state of this `fit()`. That decides whether
ddpjob's state is loaded, or the checkpoint that the script has passed to Lightning.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpjob.errors import Error
from ddpjob.frontends.calls import script
from ddpjob.frontends.calls.call import Call, Stage
from ddpjob.frontends.calls.patches import Patches
from ddpjob.frontends.calls.settings import differences
from ddpjob.frontends.lightning import parts, progress, settings
from ddpjob.frontends.lightning.checkpoint_files import CheckpointFiles
from ddpjob.frontends.lightning.fitting import Fitting, Outset
from ddpjob.wire.settings import JobSettings

Method = Callable[..., Any]

_NAME = "lightning.Trainer.fit"


class Opening(Patches):
    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer
        self._own: script.OwnCheckpoint | None = None
        # A second `fit()` of the same Trainer counts on from the first.
        self._steps_before = progress.steps_of(trainer.global_step, len(trainer.optimizers))
        self.wrap(trainer._data_connector, "prepare_data", self._prepare_data)
        self.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._open)
        self.wrap(trainer._checkpoint_connector, "restore_training_state", self._restore_training_state)
        self.wrap(trainer.fit_loop, "on_run_start", self._begin)

    def _prepare_data(self, original: Method) -> None:
        """The script's hooks may start to read a loader from here on, and a session has to see that."""
        self._session = (script.Script.active or script.Script(_NAME, self._trainer.strategy.root_device)).session
        self._session.allow_any_time()
        original()

    def _open(self, original: Method, path: Any = None, *rest: Any) -> None:
        trainer = self._trainer
        self._own = self._own_checkpoint(path, *rest) if path else None
        opened = script.protected_call(_NAME, trainer.strategy.root_device, settings.at_start(trainer), self._own)
        call = self._call = self.enter_context(opened)
        # With its handler, SIGTERM ends the script with exit code 0. Without it, that is a fault like any other.
        self.silence(trainer._signal_connector, "register_signal_handlers")
        index = self._session.cursor.loop
        self._outset = Outset(path=path and str(path), progress="", settings={}, first_step=0, index=index)
        if call.stored is not None:
            self._outset, path = call.stored["framework"]["outset"], None
        if self._outset["path"] or JobSettings.from_environment().init_from:
            call.watch_early(trainer.lightning_module, *parts.watched(trainer))
        original(path, *rest)

    def _own_checkpoint(self, path: Any, *rest: Any) -> script.OwnCheckpoint:
        trainer, step = self._trainer, -1
        try:
            if trainer.is_global_zero:
                loaded = trainer.strategy.load_checkpoint(path, *rest)
                step = progress.steps_of(loaded["global_step"], len(loaded["optimizer_states"]))
                step = max(0, step - self._steps_before)
        except Exception:  # a torn file fails in many ways. If it is needed, Lightning says how
            step = -1
        folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
        is_among_outputs = any(Path(path).resolve().is_relative_to(Path(each).resolve()) for each in folders if each)
        return script.OwnCheckpoint(str(path), step, is_among_outputs)

    def _restore_training_state(self, original: Method) -> None:
        """A resume leaves the loops as the first attempt had them here, after any checkpoint that it had loaded."""
        trainer, call = self._trainer, self._call
        self._settings = settings.of_optimizers(trainer)
        original()
        if call.stored is not None:
            progress.write(trainer, self._outset["progress"], call.has_other_size)
        else:
            self._outset["progress"] = progress.read(trainer)
            steps = progress.steps_of(trainer.global_step, len(trainer.optimizers))
            self._outset["first_step"] = max(0, steps - self._steps_before)

    def _begin(self, original: Method) -> None:
        trainer, call = self._trainer, self._call
        now = self._settings | settings.of_data(trainer.fit_loop._combined_loader.flattened)
        if call.stored is None:
            self._outset["settings"] = now
        else:
            trainer._checkpoint_connector._ckpt_path = self._outset["path"]  # ModelCheckpoint never deletes that file
            self._compare(call, self._outset["settings"], now)
        session, first_step, index = self._session, self._outset["first_step"], self._outset["index"]
        files = self.enter_context(CheckpointFiles(trainer, call, session.output_dir, index, first_step))
        fitting = self.enter_context(Fitting(trainer, call, files, self._outset))
        call.count_from(first_step, max(0, progress.total_steps(trainer) - self._steps_before))
        fitting.begin(original)

    def _compare(self, call: Call, was: dict[str, str], now: dict[str, str]) -> None:
        """The settings that were not known yet when the call was opened. Collective."""
        if not (listed := self._session.group.decide(0, lambda: differences(was, now, call.has_other_size))):
            return
        if call.stage is Stage.FINISHED or not (JobSettings.from_environment().furthest_step or self._own):
            raise Error(
                f"the stored state is of other arguments ({listed}). Change them back to resume it. Or use another "
                "output folder, with checkpoint.initFrom if you want to start from its weights."
            )
        call.admit(f"the restarted script has other settings: {listed}")
