"""Saves a model's buffers for each rank, since batch norm's statistics come from each rank's own batches."""

from typing import Any

import torch

from ddpjob.state import layout

# A larger buffer, such as an attention mask, is usually constant. It is stored per rank only once it has changed.
_SMALL_BYTES = 2**16


class Buffers:
    def __init__(self, model: torch.nn.Module, follow_rank_0: bool = False) -> None:
        """`follow_rank_0` says that DDP gives all ranks rank 0's buffers before the next step."""
        self.follow_rank_0 = follow_rank_0
        self._model = model
        self._constant = {
            name: buffer.detach().to("cpu", copy=True)
            for name, buffer in self._buffers().items()
            if buffer.nbytes > _SMALL_BYTES
        }

    def state_dict(self) -> dict[str, torch.Tensor]:
        buffers = self._buffers()
        for name, first in list(self._constant.items()):
            if name not in buffers or not torch.equal(first, buffers[name].cpu()):
                del self._constant[name]
        return {name: buffer for name, buffer in buffers.items() if name not in self._constant}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        buffers = self._buffers()
        for name, stored in state.items():
            self._constant.pop(name, None)
            if name in buffers and buffers[name].shape == stored.shape:
                buffers[name].copy_(stored)
            elif name in buffers:  # a cache that had grown
                owner, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(owner), attribute, stored.to(buffers[name].device))

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {name: buffer for name, buffer in self._model.named_buffers() if layout.can_hold(buffer)}
