"""Weights from another run: `ddpjob.load_weights`, and a job's `checkpoint.initFrom`."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from ddpjob.session import runs
from ddpjob.session.group import Group
from ddpjob.session.session import Session
from ddpjob.state import weights


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dict of a checkpoint's first model, on the CPU, for `model.load_state_dict`. Needs no job.

    `path` is a checkpoint's folder, an output folder (for its newest whole checkpoint), or an exported `.pt` or
    `.safetensors` file. Not collective.
    """
    if Session.active is not None:
        Session.active.wait_for_rank_0()
        path = runs.path_to_load(Path(path), Session.active.shared_dir, Session.active.output_dir)
    return weights.read(path)


def start_from(source: str, model: torch.nn.Module, group: Group, log: logging.Logger) -> None:
    """Collective."""
    group.decide(0, lambda: weights.load_into(model, weights.read(source), f"initFrom {source}"))
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            group.broadcast(tensor, 0)
    log.info("starting from the weights in %s", source)
