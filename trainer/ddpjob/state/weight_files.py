"""Reads a model's weights from a checkpoint, an output folder or an exported file, and writes them as an export.

If a checkpoint holds several models, it reads the first.
"""

import contextlib
import functools
import itertools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ddpjob.errors import Error
from ddpjob.state import layout, trees
from ddpjob.state.keys import FIRST_MODEL, Key, Kind
from ddpjob.state.leaves import Fetched, each_leaf
from ddpjob.state.references import references_in
from ddpjob.state.shards.reading import ShardSet
from ddpjob.storage.manifest import MANIFEST, MODEL_FILE, STATE_FILE, Damaged, Manifest, frozen_files, verify
from ddpjob.storage.ranges import FolderRanges
from ddpjob.storage.rereading import Replaced, reread, until_not_replaced
from ddpjob.storage.store import Store

T = TypeVar("T")


class Weights(NamedTuple):
    # The state dict, with leaves where a tensor can be read by itself.
    outline: dict[str, Any]
    # The files that `from_pretrained` needs beside it, if the checkpoint has them.
    configs: dict[str, str]


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    return _explained(Path(path), lambda: _take(Path(path), lambda weights: dict(each_leaf(weights.outline))))


def open_weights(path: str | os.PathLike[str]) -> Weights:
    """Checks a checkpoint's bytes, and keeps none of its tensors in memory."""
    return _explained(Path(path), lambda: _take(Path(path), lambda weights: weights))


def write(path: Path, shapes: layout.Tensors, fetch: Callable[[str], torch.Tensor], beside: Mapping[str, str]) -> None:
    """A safetensors file, one tensor at a time, and the texts `beside` it. Earlier files stay until all are whole."""
    with replacing_in(path) as unfinished:
        with (unfinished / path.name).open("wb") as file:
            file.writelines(layout.chunks(shapes, fetch))
        for name, text in beside.items():
            (unfinished / name).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def replacing_in(path: Path) -> Iterator[Path]:
    """Gives a folder whose files then move beside `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tmp-", dir=path.parent) as unfinished:
            yield Path(unfinished)
            for file in Path(unfinished).iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
                file.replace(path.parent / file.name)
    except OSError as error:
        raise Error(f"cannot export to {path}: {error.strerror}. Free some space there, or make it writable.") from None


def _explained(path: Path, action: Callable[[], T]) -> T:
    try:
        return until_not_replaced(path, lambda: reread(path, action))
    except (Damaged, ValueError) as damage:
        raise Error(f"{path} is damaged: {damage}. Use another checkpoint.") from None
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}.") from None


def _take(path: Path, use: Callable[[Weights], T]) -> T:
    """Raises Replaced."""
    if path.is_file():
        return use(Weights(_open_export(path), {}))
    if (path / MANIFEST).exists():
        # A name's link is followed once, or two files could come from two versions.
        folder, manifest = path.resolve() if path.is_symlink() else path, None
    elif newest := Store(path.parent if path.name == "checkpoints" else path).newest_whole(_warn):
        folder, manifest = newest
    else:
        raise Error(f"there is no checkpoint at {path}. Give a checkpoint's folder, an output folder or an export.")
    try:
        taken = use(_open(folder, manifest or verify(folder)))
    except Exception:
        if folder.exists():
            raise
        raise Replaced from None
    if folder == path and path.is_symlink():  # in a copied output folder, a name is a folder until its next save
        raise Replaced
    return taken


def _open(path: Path, manifest: Manifest) -> Weights:
    stored = trees.load((path / STATE_FILE).read_bytes(), path / STATE_FILE)["objects"].get(str(FIRST_MODEL))
    if stored is None:
        raise Error(f"the checkpoint {path} holds no model. Pass the model to run.prepare when training.")
    outline = _join_shards(path, manifest) if manifest.is_sharded else _with_frozen(path, stored["state"])
    return Weights(outline, stored.get("configs", {}))


def _join_shards(folder: Path, manifest: Manifest) -> dict[str, Any]:
    ranges = FolderRanges(folder)
    ranges.hold(manifest.files)
    shards = ShardSet(ranges, {name: each.size for name, each in manifest.files.items()}, str(folder))
    is_pipeline = len({frozenset(each) for each in shards.outlines(FIRST_MODEL)}) > 1
    joined: dict[str, Any] = {}
    # A rank of an interleaved pipeline has several stages, and the script passes each as a model.
    for model in (Key(Kind.MODEL, str(number)) for number in (itertools.count() if is_pipeline else [0])):
        if not (outlines := shards.outlines(model)):
            break
        if all(outline.keys() <= joined.keys() for outline in outlines):  # a copy, such as a moving average
            continue
        taken = (key for outline in outlines for key in outline if key in joined)
        if clash := shards.clashes.get(model.prefix) or next(taken, None):
            raise Error(
                f"the ranks of {folder} hold different tensors under one name, {clash}, so they make no single model. "
                "Give each pipeline stage's layers the names that they have in the whole model, as with an "
                "nn.ModuleDict. A resume needs no such names."
            )
        for outline in outlines:
            joined |= {key: each for key, each in outline.items() if key not in joined}
    if shards.drift is not None:
        name, first, other = shards.drift
        _warn(f"{name} of {folder} differs between rank {first} and rank {other}. These weights are the lower rank's")
    return joined


def _with_frozen(folder: Path, rest: Any) -> dict[str, Any]:
    state = dict(trees.join(rest, _open_export(folder / MODEL_FILE).__getitem__))
    needed = {each.file for each in references_in(state).values()}
    files = {file: _open_export(path) for path, file in frozen_files(folder).items() if file in needed}
    return state | {key: files[each.file][each.name] for key, each in references_in(state).items()}


def _open_export(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        entries = layout.read_entries(file := layout.map_file(path))
        return {
            key: Fetched(each.dtype, each.shape, functools.partial(each.view, file)) for key, each in entries.items()
        }
    state = trees.load(path.read_bytes(), path)
    if not isinstance(state, Mapping):
        raise Error(f"{path} holds a {type(state).__name__}, not a state dict.")
    return dict(state)


def _warn(message: str) -> None:
    logging.getLogger("ddpjob").warning(message)
