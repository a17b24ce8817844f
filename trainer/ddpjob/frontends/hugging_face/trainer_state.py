"""Saves and restores a `Trainer`'s own bookkeeping, such as its `state`, its `control` and the loss since its last log.

Its ordinary attributes are saved by `calls/attributes.py`.
"""

import json
from collections.abc import Mapping
from types import FrameType
from typing import Any

from ddpjob.state import dtensors

# They follow from the rank, or from the number of workers.
_OF_THIS_RANK = ("is_local_process_zero", "is_world_process_zero")
_OF_THIS_SIZE = ("max_steps", "num_train_epochs", "train_batch_size", "logging_steps", "eval_steps", "save_steps")
# Trainer sets these from the step that it starts at, so they differ in a resumed attempt before anything has changed.
_FROM_THE_START = ("_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")


class TrainerState:
    def __init__(self, trainer: Any, has_other_size: bool) -> None:
        # Batches of this epoch that Trainer's own resume has left out.
        self.skipped = 0
        # `state.epoch` and `state.global_step` at that time.
        self.epoch_began_at: list[float] = [0, 0]
        # Its gradient norm and its learning rate.
        self.last_step: list[Any] = []
        # Older releases keep the loss since the last log in a variable of this frame.
        self.loop_frame: FrameType | None = None
        self._trainer = trainer
        self._fresh = _OF_THIS_RANK + _OF_THIS_SIZE * has_other_size

    def loaders(self) -> Mapping[str, Any]:
        found = {"train": self._trainer.callback_handler.train_dataloader}
        found |= {f"eval {name}": loader for name, loader in self._lasting_eval_loaders().items()}
        inner = {f"{name} base": vars(each).get("base_dataloader") for name, each in found.items()}
        return {name: loader for name, loader in (found | inner).items() if loader is not None}

    def prepare_for(self, state: dict[str, Any]) -> None:
        """Makes what the first attempt has made on first use, so that it can get its state back."""
        trainer, collator = self._trainer, self._trainer.data_collator
        for name in state["eval_loaders"]:
            with_name = isinstance(trainer.eval_dataset, dict)
            trainer.get_eval_dataloader(name if with_name else None)
        if state["collator_has_generator"] and collator.generator is None:
            collator.create_rng()

    def read(self) -> dict[str, Any]:
        trainer, collator = self._trainer, self._trainer.data_collator
        plain = {
            "state": vars(trainer.state),
            "control": vars(trainer.control),
            "last_step": self.last_step,
            "trainer": {name: getattr(trainer, name) for name in _FROM_THE_START if hasattr(trainer, name)},
        }
        return {
            # As text, since a long log history would take most of a snapshot's time otherwise.
            "plain": json.dumps(plain, default=_as_plain),
            "loss": self._loss(),
            "skipped": self.skipped,
            "epoch_began_at": self.epoch_began_at,
            "eval_loaders": list(self._lasting_eval_loaders()),
            "collator_has_generator": hasattr(collator, "create_rng") and collator.generator is not None,
        }

    def write(self, state: dict[str, Any]) -> None:
        trainer, plain = self._trainer, json.loads(state["plain"])
        vars(trainer.state).update({name: value for name, value in plain["state"].items() if name not in self._fresh})
        vars(trainer.control).update(plain["control"])
        vars(trainer).update(plain["trainer"])
        self.last_step = plain["last_step"]
        self._loss().copy_(state["loss"])

    def _loss(self) -> Any:
        if hasattr(self._trainer, "_tr_loss"):
            return self._trainer._tr_loss
        assert self.loop_frame is not None
        return self.loop_frame.f_locals["tr_loss"]

    def _lasting_eval_loaders(self) -> dict[str, Any]:
        return getattr(self._trainer, "_eval_dataloaders", {})


def _as_plain(value: Any) -> Any:
    if dtensors.is_dtensor(value):  # a gradient's norm. All ranks of a sharded state save at once
        value = value.full_tensor()
    return value.tolist() if hasattr(value, "tolist") else str(value)
