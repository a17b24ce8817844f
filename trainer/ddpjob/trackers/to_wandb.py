"""Sends reported values to Weights & Biases.

The run's id is kept in the output folder, so that a resumed job carries on in the same run. The `WANDB_*` variables set
everything else.
"""

import os
import secrets
import shutil
from pathlib import Path

import wandb


class WeightsAndBiases:
    def __init__(self, output_dir: Path) -> None:
        id_file = output_dir / "wandb" / "run-id"
        id_file.parent.mkdir(exist_ok=True)
        if not id_file.exists() or not id_file.read_text():
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4))
        run_id, is_offline = id_file.read_text(), os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        self._run = wandb.init(
            id=run_id,
            dir=output_dir,
            name=os.environ.get("WANDB_NAME", output_dir.name),
            project=os.environ.get("WANDB_PROJECT", "ddpjob"),
            resume=None if is_offline else "allow",
            settings=wandb.Settings(console="off", quiet=True),
        )
        # An offline run cannot be resumed. It is written again from the first step, in place of the old one.
        for folder in id_file.parent.glob(f"offline-run-*-{run_id}") if self._run.offline else ():
            if not folder.samefile(Path(self._run.dir).parent):
                shutil.rmtree(folder, ignore_errors=True)
        self.last_step = self._step = self._run.step - 1

    def add(self, step: int, values: dict[str, float]) -> None:
        if step > self._step:
            self._run.log(dict(values), step=step, commit=True)
        else:  # wandb takes nothing more for a step that it has
            self._run.summary.update(values)
        self._step = step

    def flush(self) -> None:
        """wandb sends at its own pace."""

    def close(self) -> None:
        self._run.finish()
