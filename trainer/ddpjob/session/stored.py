"""Opens a snapshot or checkpoint of replicated state, so that all ranks can load it.

Only one rank needs to have the files. It broadcasts each tensor to the others when an object asks for it.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.state import layout, trees
from ddpjob.state.capture import FIRST_CALL, REGISTERED_FILE
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.state.leaves import Fetched, Leaf
from ddpjob.state.rank_part import RankPart
from ddpjob.state.references import references_in
from ddpjob.storage.manifest import (
    FROZEN_LIST,
    STATE_FILE,
    rank_file,
)

Files = dict[str, memoryview]


class StoredObject(NamedTuple):
    class_name: str
    # Where its tensors are, and the rest of its state.
    file: str
    rest: Any
    # A model's `frozen.History`.
    frozen: dict[str, Any]


class Stored:
    """A stored state. Its tensors stay with the rank `source` until an object asks for them."""

    is_sharded = False

    def __init__(self, group: Group, source: int, files: Files, origin: str, is_shared: bool = False) -> None:
        """`is_shared` says that every rank has `files`, so that none needs a broadcast."""
        self.origin = origin
        self._is_shared = is_shared
        self.group = group
        self._source = source
        self._files = files
        rest, self._entries, part_sizes = group.decide(source, self._describe)
        self._take(trees.load(rest, f"{STATE_FILE} of {origin}"))
        # How many ranks have stored a part. A rank that had no part then gets rank 0's.
        self.workers = len(part_sizes)
        self.part = RankPart(self._fetch_part(part_sizes), group.device, origin) if part_sizes else None

    def outline(self, key: Key, item: Any) -> Any:
        """The state for `item`, with leaves in the place of its tensors. Reading one may be collective."""
        _, file, rest, _ = self.objects[key]
        state = trees.join(rest, functools.partial(self._leaf, file))
        frozen = references_in(state) if key.kind is Kind.MODEL else {}
        return (
            state | {name: self._leaf(each.file.frozen_name, each.name) for name, each in frozen.items()}
            if frozen
            else state
        )

    def state_of(self, key: Key, borrow: bool = False, part: str | None = None, to_device: bool = False) -> Any:
        """Collective. `borrow` skips a copy, for a caller that does not keep the tensors."""
        _, file, rest, _ = self.objects[key]
        return trees.join(rest if part is None else rest[part], lambda name: self.tensor(file, name, borrow, to_device))

    def tensor(self, file: str, name: str, borrow: bool, to_device: bool = False) -> torch.Tensor:
        """Collective. With `to_device` only a single number, such as an optimizer's step, stays in host memory."""
        entry: layout.Entry = self._entries[file][name]
        moves = (to_device and math.prod(entry.shape) > 1) or (file == REGISTERED_FILE and name in self._on_gpu)
        device = self.group.device if moves else torch.device("cpu")
        if self._is_shared or self.group.rank == self._source:
            tensor = entry.view(self._files[file]).to(device, copy=not borrow)
        else:
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
        if entry.size and not self._is_shared:
            self.group.broadcast(tensor.view(-1).view(torch.uint8), self._source)
        return tensor

    def was_arranged_otherwise(self, is_sharded: bool) -> bool:
        """After loading, into objects that are sharded or not. Another number of workers is the front end's to say."""
        return is_sharded and self.workers in (0, self.group.size)

    def release(self) -> None:
        """Collective. No rank may write a snapshot into memory that another is still reading."""
        if self._is_shared:
            self.group.exchange(None)

    def _leaf(self, file: str, name: str) -> Leaf:
        entry: layout.Entry = self._entries[file][name]
        return Fetched(entry.dtype, entry.shape, functools.partial(self.tensor, file, name, borrow=True))

    def _take(self, contents: Any) -> None:
        try:
            self.cursor = Cursor(**contents["cursor"])
            self.objects = {
                Key.parse(key): StoredObject(each["class"], each["file"], each["state"], each.get("frozen", {}))
                for key, each in contents["objects"].items()
            }
            self.lines = str(contents.get("lines", ""))
            self.call = str(contents.get("call", FIRST_CALL))
            self.extras = dict(contents.get("extras", {}))
            self._on_gpu = set(contents.get("on_gpu", ()))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Error(
                f"{STATE_FILE} of {self.origin} was not written by ddpjob. Use another output folder."
            ) from None

    def _describe(self) -> tuple[bytes, dict[str, dict[str, layout.Entry]], list[int]]:
        parts = list(itertools.takewhile(self._files.__contains__, map(rank_file, itertools.count())))
        try:
            shared = self._files.keys() - {STATE_FILE, FROZEN_LIST, *parts}
            entries = {name: layout.read_entries(self._files[name]) for name in shared}
        except ValueError as error:
            raise Error(f"a file of {self.origin} was not written by ddpjob: {error}.") from None
        return bytes(self._files[STATE_FILE]), entries, [len(self._files[name]) for name in parts]

    def _fetch_part(self, sizes: list[int]) -> bytes:
        group = self.group
        own = group.rank if group.rank < len(sizes) else 0
        if self._is_shared:
            return bytes(self._files[rank_file(own)])
        found = b""
        for rank, size in enumerate(sizes[: group.size]):  # one by one, so that no rank must hold all of them
            data = self._files[rank_file(rank)] if group.rank == self._source else bytes(size)
            received = group.broadcast(layout.as_tensor(data), self._source)
            found = layout.as_bytes(received) if rank == own else found
        return found
