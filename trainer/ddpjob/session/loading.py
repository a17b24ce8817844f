"""Weights from another run: `ddpjob.load_weights`, and a job's `checkpoint.initFrom`."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.session import mirrored, runs
from ddpjob.session.group import Group
from ddpjob.session.session import Session
from ddpjob.state import weights
from ddpjob.storage.buckets.reading import OUTAGE_SECONDS, local_copy
from ddpjob.uris import is_uri
from ddpjob.wire.settings import JobSettings

_FIRST_ANSWER_SECONDS = 60


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dict of a checkpoint's first model, on the CPU, for `model.load_state_dict`. Needs no job.

    `path` is a checkpoint's folder, an output folder (for its newest whole checkpoint), or an exported `.pt` or
    `.safetensors` file, on this machine or as a URI in a bucket. Not collective.
    """
    session, settings = Session.active, JobSettings.from_environment()
    if session is not None:
        session.wait_for_rank_0()
        path = path if is_uri(path) else runs.path_to_load(Path(path), session.shared_dir, session.output_dir)
    uri = os.fspath(path) if is_uri(path) else mirrored.uri_of(Path(path), settings)
    has_rank_0s_disk = session is None or session.group.rank < session.group.local_size
    if uri is None or (has_rank_0s_disk and not is_uri(path) and Path(path).is_file()):
        return weights.read(path)
    if session is None or not f"{uri}/".startswith(f"{settings.output_uri}/"):
        return _read(uri, patience=0)
    with session.busy(OUTAGE_SECONDS):  # the bucket may be behind rank 0's folder
        session.marks.wait()
        return _read(uri, OUTAGE_SECONDS)


def _read(source: str | os.PathLike[str], patience: float) -> dict[str, Any]:
    """`patience` is how long a bucket may be away."""
    if not is_uri(source):
        return weights.read(source)
    with local_copy(os.fspath(source), patience) as path:
        try:
            return weights.read(path)
        except Error as error:
            raise Error(str(error).replace(str(path), os.fspath(source))) from None


def start_from(source: str, model: torch.nn.Module, group: Group, log: logging.Logger) -> None:
    """Collective."""
    group.decide(0, lambda: weights.load_into(model, _read(source, _FIRST_ANSWER_SECONDS), f"initFrom {source}"))
    take_rank_0s(model, group)
    log.info("starting from the weights in %s", source)


def take_rank_0s(model: torch.nn.Module, group: Group) -> None:
    """Collective."""
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            group.broadcast(tensor, 0)
