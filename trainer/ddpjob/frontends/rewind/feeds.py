"""Reads the items of a training loop, and finds a given item again after a fault.

A feed wraps what the loop iterates over. There is one class for each way of getting back to an item: skipping in a
range or a list, skipping in a DataLoader's sampler, loading a `state_dict`, or reading a stream again from its start.
"""

import collections
import dataclasses
import gc
import itertools
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddpjob.frontends.rewind import loader_parts, values
from ddpjob.frontends.rewind.loaders import is_loader, length_of
from ddpjob.frontends.rewind.passes import Jump, Pass
from ddpjob.state import layout, randomness

_FIXED: tuple[type, ...] = (range, list, tuple, itertools.count, type(iter(range(0))), type(iter([])), type(iter(())))
_DRAWS_KEPT = 8
_SAMPLED = 256


def sources_behind(source: Any) -> list[Any]:
    """Looks through the wrappers that hand on every item as it comes: enumerate, zip, islice and tqdm."""
    inner: list[Any]
    if type(source) in (enumerate, zip):
        inner = [each for each in source.__reduce__()[1] if isinstance(each, Iterator)]
    elif type(source) is itertools.islice:
        inner = [each for each in gc.get_referents(source) if isinstance(each, Iterator)]
    elif is_progress_bar(source):
        inner = [source.iterable]
    elif isinstance(source, types.GeneratorType) and source.gi_code.co_name == "__iter__" and source.gi_frame:
        owner = source.gi_frame.f_locals.get("self")
        inner = [owner] if is_progress_bar(owner) or _only_reads_ahead(owner) else []
    else:
        inner = []
    return [each for wrapped in inner for each in sources_behind(wrapped)] or [source]


def is_progress_bar(item: object) -> bool:
    return any(kind.__module__ == "tqdm.std" for kind in type(item).__mro__)


def _only_reads_ahead(item: object) -> bool:
    return type(item).__name__ == "DataLoaderShard"


def is_plain_loader(source: object) -> bool:
    """One whose batches come straight from torch's own iterator."""
    if _only_reads_ahead(source):
        return is_plain_loader(vars(source)["base_dataloader"])
    if isinstance(source, _BaseDataLoaderIter):
        return type(source).__module__ == _BaseDataLoaderIter.__module__
    return getattr(type(source), "__iter__", None) is torch.utils.data.DataLoader.__iter__


def feed_for(source: Any) -> "Feed":
    behind = sources_behind(source)
    if all(type(each) in _FIXED for each in behind):
        return FixedFeed(source, behind)
    if all(type(each) in _FIXED or is_plain_loader(each) for each in behind):
        return (ReadAheadFeed if any(map(_only_reads_ahead, behind)) else LoaderFeed)(source, behind)
    if values.is_stateful(source) and not (is_loader(type(source)) and hasattr(source, "base_dataloader")):
        return SeekingFeed(source, behind)
    return StreamFeed(source, behind)


class Feed:
    """Gets to an item by reading all before it. The other feeds know a shorter way, or need more for this one."""

    # Reading an item may draw random numbers.
    may_draw = True

    def __init__(self, source: Any, behind: list[Any]) -> None:
        self.source = source
        self.behind = behind
        lengths = [length for each in behind if (length := length_of(each)) is not None]
        self.length = length_of(source) if len(behind) > len(lengths) else min(lengths)
        self.passes: list[Pass] = []
        self._items: Iterator[Any] = iter(())

    def open(self) -> None:
        self._items = iter(self.source)

    def close(self) -> None:
        """Lets go of the iterator, as a `for` does at its end."""
        self._items, self.source, self.behind = iter(()), None, []

    def fetch(self, index: int) -> Any:
        return next(self._items)

    def adopt(self, this: Pass) -> None:
        """A fetch has begun to read a DataLoader."""
        self.passes = [*(each for each in self.passes if not each.is_exhausted), this]

    def mark(self) -> Any:
        """What `seek` needs from just before a fetch."""

    def state(self) -> Any:
        """What `seek` needs from just after it."""

    def seek(self, index: int, mark: Any, state: Any, on_item: Callable[[], None]) -> None:
        """Opens the source, so that the next fetch gives item `index`. Raises StopIteration if it is too short."""
        self.open()
        for earlier in range(index):
            self._before_repeating(earlier, state)
            self.fetch(earlier)
            on_item()

    def _before_repeating(self, index: int, state: Any) -> None:
        pass


class FixedFeed(Feed):
    may_draw = False

    def seek(self, index: int, mark: Any, state: Any, on_item: Callable[[], None]) -> None:
        self.open()
        if index:
            next(itertools.islice(self._items, index - 1, None))


class LoaderFeed(Feed):
    """Skips in the sampler."""

    def __init__(self, source: Any, behind: list[Any]) -> None:
        super().__init__(source, behind)
        self._jumps: list[Jump | None] = []

    def adopt(self, this: Pass) -> None:
        self.passes.append(this)
        this.jump = self._jumps.pop(0) if self._jumps else None
        if this.jump is not None and len(this.jump["states"]) != this.processes:
            this.jump["states"] = []  # num_workers has changed

    def state(self) -> Any:
        return {"jumps": [each.way_back() for each in self.passes]}

    def seek(self, index: int, mark: Any, state: Any, on_item: Callable[[], None]) -> None:
        # Without a state, the batches differ anyway.
        rough = [Jump(to=(index - 2) // _processes(each) * _processes(each), states=[]) for each in self.behind]
        self._jumps = list(state["jumps"] if state else rough)
        super().seek(index, mark, state, on_item)


def _processes(source: Any) -> int:
    return getattr(source, "num_workers", 0) or getattr(source, "_num_workers", 0) or 1


class ReadAheadFeed(LoaderFeed):
    """Accelerate's loader has loaded an item during the fetch before, with the random state of that time."""

    def __init__(self, source: Any, behind: list[Any]) -> None:
        super().__init__(source, behind)
        self._drawn: dict[str, Any] = {}
        self._draws: collections.deque[tuple[int, dict[str, str]]] = collections.deque(maxlen=2)
        self._fetches_to_watch = 2

    def fetch(self, index: int) -> Any:
        # Reading all generators would slow every step. So the first fetches show which of them the dataset uses.
        is_watched = index > 0 and self._fetches_to_watch and all(each.is_loading for each in self.passes)
        generators = self._generators() if is_watched else self._drawn
        before = randomness.read(generators)
        self._draws.append((index, before))
        item = next(self._items)
        if is_watched:
            self._fetches_to_watch -= 1
            after = randomness.read(generators)
            self._drawn |= {name: each for name, each in generators.items() if after[name] != before[name]}
        return item

    def state(self) -> Any:
        return {**super().state(), "draws": dict(self._draws)}

    def _before_repeating(self, index: int, state: Any) -> None:
        if state and index in state["draws"]:
            randomness.write(state["draws"][index], self._generators())

    def _generators(self) -> dict[str, Any]:
        return {**randomness.default_generators(), **loader_parts.generators_in(self.behind)}


class SeekingFeed(Feed):
    """An object with `state_dict` finds its place by itself."""

    def __init__(self, source: Any, behind: list[Any]) -> None:
        super().__init__(source, behind)
        self._holder = values.Holder(f"the guarded {type(source).__name__}", source, list)

    def mark(self) -> Any:
        return self._holder.copy_if_small(2**62)

    def seek(self, index: int, mark: Any, state: Any, on_item: Callable[[], None]) -> None:
        self._holder.load_state_dict(mark)
        self.open()


class StreamFeed(Feed):
    """A stream may shuffle with torch's default generator, which dropout has used in between.

    So that generator's state is kept from before the last fetches that drew from it, and those that began a pass.
    """

    def __init__(self, source: Any, behind: list[Any]) -> None:
        super().__init__(source, behind)
        self._draws: collections.deque[tuple[int, torch.Tensor]] = collections.deque(maxlen=_DRAWS_KEPT)
        self._pass_starts = self._draws.copy()

    def fetch(self, index: int) -> Any:
        before, passes = torch.default_generator.get_state(), self.passes
        item = next(self._items)
        if not torch.equal(before, torch.default_generator.get_state()):
            (self._draws if self.passes is passes else self._pass_starts).append((index, before))
        return item

    def state(self) -> Any:
        return dict([*self._draws, *self._pass_starts])

    def _before_repeating(self, index: int, state: Any) -> None:
        if state and index in state:
            torch.default_generator.set_state(state[index])


def fingerprint(item: Any) -> int:
    """From a sample of its numbers and strings. It shows whether a resume has found the same item."""
    return zlib.crc32(repr(_sample(item, depth=4)).encode(errors="backslashreplace"))


def _sample(item: Any, depth: int) -> Any:
    if isinstance(item, str | bytes):
        return item[:_SAMPLED]
    if isinstance(item, int | float):
        return item
    if values.is_numpy(item):
        return item.shape, item.flat[:: item.size // _SAMPLED + 1].tolist()
    if isinstance(item, torch.Tensor) and layout.can_hold(item):
        stride = item.numel() // _SAMPLED + 1
        if item.is_contiguous():
            return tuple(item.shape), item.detach().view(-1)[::stride].tolist()
        places = torch.arange(0, item.numel(), stride, device=item.device)  # flattening would copy all of it
        return tuple(item.shape), item.detach()[torch.unravel_index(places, item.shape)].tolist()
    if dataclasses.is_dataclass(item):
        item = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if depth and isinstance(item, Mapping | list | tuple):
        parts = item.values() if isinstance(item, Mapping) else item
        return [_sample(part, depth - 1) for part in itertools.islice(parts, 16)]
    return None
