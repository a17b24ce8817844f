"""Loads the weights of another run, for `ddpjob.load_weights` and for a job's `checkpoint.initFrom`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddpjob.errors import Error
from ddpjob.session import mirrored, runs
from ddpjob.session.group import Group
from ddpjob.session.session import Session
from ddpjob.state import weight_files, weights
from ddpjob.state.leaves import Fetched, Leaf, each_leaf
from ddpjob.state.shards import filling
from ddpjob.storage.buckets.patience import OUTAGE_SECONDS
from ddpjob.storage.buckets.reading import local_copy
from ddpjob.uris import is_uri
from ddpjob.wire.settings import JobSettings

_FIRST_ANSWER_SECONDS = 60


class _Shape(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a model's weights from a checkpoint or an exported file.

    It works in any Python process, with or without a job, and one rank may call it alone. If a checkpoint holds
    several models, it reads the first one that the script gave to `run.prepare` or `ddpjob.protect`. A sharded model
    is put together in memory.

    Args:
        path: A checkpoint's folder, an output folder, or an exported `.pt` or `.safetensors` file. For an output
            folder, the newest undamaged checkpoint is read. Each may be on this machine, or in a bucket and given as a
            URI, such as `s3://bucket/folder`.

    Returns:
        The state dict, with its tensors on the CPU, for `model.load_state_dict`.

    Raises:
        Error: There is no checkpoint at `path`, or it is damaged, cannot be read or holds no model.
    """
    session, settings = Session.active, JobSettings.from_environment()
    if session is not None:
        session.wait_for_rank_0()
        path = path if is_uri(path) else runs.path_to_load(Path(path), session.shared_dir, session.output_dir)
    uri = os.fspath(path) if is_uri(path) else mirrored.uri_of(Path(path), settings)
    has_rank_0s_disk = session is None or session.group.rank < session.group.local_size
    if uri is None or (has_rank_0s_disk and not is_uri(path) and Path(path).is_file()):
        return weight_files.read(path)
    if session is None or not f"{uri}/".startswith(f"{settings.output_uri}/"):
        return _read(uri, patience=0)
    with session.busy(OUTAGE_SECONDS):  # the bucket may be behind rank 0's folder
        session.marks.wait()
        return _read(uri, OUTAGE_SECONDS)


def _read(source: str | os.PathLike[str], patience: float) -> dict[str, Any]:
    with on_this_machine(source, patience) as path:
        return weight_files.read(path)


@contextlib.contextmanager
def on_this_machine(source: str | os.PathLike[str], patience: float) -> Iterator[Path]:
    """A path, or a copy of what a URI names. `patience` is how long a bucket may be away."""
    if not is_uri(source):
        yield Path(source)
        return
    with local_copy(os.fspath(source), patience) as path:
        try:
            yield path
        except Error as error:
            raise Error(str(error).replace(str(path), os.fspath(source))) from None


def start_from(source: str, model: torch.nn.Module, session: Session) -> None:
    """Collective."""
    if session.is_sharded:
        _start_shards_from(source, model, session.group)
    else:
        origin = f"initFrom {source}"
        session.group.decide(0, lambda: weights.load_into(model, _read(source, _FIRST_ANSWER_SECONDS), origin))
        take_rank_0s(model, session.group)
    session.log.info("starting from the weights in %s", source)


def _start_shards_from(source: str, model: torch.nn.Module, group: Group) -> None:
    """Rank 0 reads one tensor at a time, and each rank takes its block of it. Collective."""
    with contextlib.ExitStack() as stack:
        stored: dict[str, Any] = {}

        def describe() -> dict[str, Any]:
            stored.update(
                weight_files.open_weights(stack.enter_context(on_this_machine(source, _FIRST_ANSWER_SECONDS))).outline
            )
            return {
                key: _Shape(each.dtype, each.shape) if isinstance(each, Leaf | torch.Tensor) else each_leaf(each)
                for key, each in stored.items()
            }

        def fetch(key: str, shape: _Shape) -> torch.Tensor:
            return group.broadcast(
                each_leaf(stored[key]) if group.is_main else torch.empty(shape.shape, dtype=shape.dtype), 0
            )

        outline = {
            key: Fetched(*each, functools.partial(fetch, key, each)) if isinstance(each, _Shape) else each
            for key, each in group.decide(0, describe).items()
        }
        # A pipeline's stages each take their own layers.
        others = set().union(*group.exchange(set(own := weights.own_state(model)))) - own.keys()
        filling.fill_model(model, outline, f"initFrom {source}", others)


def take_rank_0s(model: torch.nn.Module, group: Group) -> None:
    """Collective."""
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            group.broadcast(tensor, 0)
