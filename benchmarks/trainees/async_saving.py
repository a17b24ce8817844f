"""Checkpoints by `torch.distributed.checkpoint` at its quickest: in the background, from buffers that are kept."""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


class Checkpoints:
    def __init__(self, folder: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._folder, self._objects, self._last = Path(folder, "dcp"), (model, optimizer), None
        self._stager = DefaultStager(StagingOptions(False, True, False, False))
        self._group = dist.new_group()  # the writing thread's collectives must not cross DDP's

    def resume(self) -> int:
        if not (steps := self._whole_steps()):
            return 0
        dcp.load(state := self._state(), checkpoint_id=self._folder / str(steps[-1]))
        set_state_dict(*self._objects, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return steps[-1]

    def save(self, step: int) -> None:
        if self._last is not None:
            self._last.result()
        writer = dcp.FileSystemWriter(self._folder / str(step), sync_files=False)
        self._last = dcp.async_save(
            self._state(), storage_writer=writer, async_stager=self._stager, process_group=self._group
        )
        if dist.get_rank() == 0:
            self._last.add_done_callback(self._remove_old)

    def _remove_old(self, _: object) -> None:
        for step in self._whole_steps()[:-2]:
            shutil.rmtree(self._folder / str(step), ignore_errors=True)

    def _state(self) -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(*self._objects), strict=True))

    def _whole_steps(self) -> list[int]:
        return sorted(int(file.parent.name) for file in self._folder.glob("*/.metadata"))
