"""Reads one rank's batches from an `IterableDataset`, which we call a stream.

A stream has no indices to jump to. So a resume reads it again from the start of the epoch, up to the saved position.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.fetch import fetching_parts
from ddpjob.frontends.loop.data.order import SHARDED_ADVICE, batch_size_of, fingerprint
from ddpjob.frontends.loop.data.plan import Share
from ddpjob.frontends.loop.data.processes import ProcessStates, StreamProxy, loader_like
from ddpjob.frontends.loop.data.sources import Batches, Pass, refuse_empty_shards
from ddpjob.frontends.rewind import data_state
from ddpjob.session.group import Group
from ddpjob.state import randomness

_Read = Callable[[Any], Iterator[Any]]


class StreamSource:
    """Every rank reads the whole stream, in one process, and keeps its part."""

    sharded = False
    may_differ_by_rank = replays = True

    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        self.length: int | None = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        self._loader = loader
        self._group = group
        self.processes = ProcessStates(loader) if loader.persistent_workers else None
        self._collate = loader.collate_fn if loader.batch_sampler is not None else _OneItem(loader.collate_fn)

    def batches(self, reading: Pass) -> Batches:
        dataset = self._loader.dataset
        items = self._open(_Deal(self._collate, reading), reading.epoch)
        if len(set(self._group.exchange(next(items)))) > 1:
            raise Error(
                f"the dataset {type(dataset).__name__} yields other samples on each rank. ddpjob splits the "
                f"stream itself: make the dataset yield all samples, the same on every rank. {SHARDED_ADVICE}"
            )
        return ((item[0], item[1]) for item in items)

    def _open(self, read: _Read, epoch: int) -> Iterator[Any]:
        if hasattr(dataset := self._loader.dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if self.processes is None:
            stream = StreamProxy(dataset, functools.partial(read, dataset))
        else:
            state = self.processes.states().get(0)
            stream = StreamProxy(dataset, _Successor(dataset, fetching_parts(self._loader), read, state))
        for item in (
            loader_like(self._loader, self._group, stream, num_workers=1) if self._loader.num_workers else stream
        ):
            if isinstance(item, Error):  # sent, not raised, since a loader process would wrap it
                raise item
            if self.processes is not None and isinstance(item, _State):
                self.processes.keep(0, item.text)
            else:
                yield item


class StreamShardSource(StreamSource):
    """Each rank reads a stream of its own. None knows when another's ends, so each step asks for the batches' sizes."""

    sharded = True

    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        super().__init__(loader, group)
        size, drop_last = batch_size_of(loader)
        self.own_length = self.length and (self.length // size if drop_last else -(-self.length // size))
        lengths = group.exchange(self.own_length)
        self.length = None if None in lengths else max(lengths)

    def batches(self, reading: Pass) -> Batches:
        read = _OwnBatches(self._collate, reading, *batch_size_of(self._loader))
        items = self._open(read, reading.epoch)
        if not reading.training:
            return ((Share(index, index + 1), batch) for index, (_, batch) in enumerate(items))
        first = next(items, None)
        refuse_empty_shards(self._group.exchange(int(first is not None)))
        assert first is not None
        items = itertools.chain([first], items)
        skipped = sum(1 for _ in itertools.islice(items, reading.position))
        if reading.position and max(self._group.exchange(skipped)) < reading.position:
            raise _too_short("every rank's stream ends early, but", f"batch {reading.position}")
        return self._steps(items, first[1], reading)

    def _steps(self, items: Iterator[Any], stand_in: Any, reading: Pass) -> Batches:
        position, split = reading.position, reading.split
        while True:
            own = list(itertools.islice(items, split.batches_per_rank))
            sizes = self._group.exchange([size for size, _ in own])
            if not any(sizes):
                return
            for share in split.shard_step(sizes, position):
                yield share, own[share.micro_batch][1] if share.weight else stand_in
            position += max(map(len, sizes))


class _State(NamedTuple):
    text: str


class _Successor:
    """Each pass has a new loader process. In place of a persistent one, it carries on from the last one's state.

    It sends its own after the first sample and after the last. Those places are the same in a resumed pass.
    """

    def __init__(self, dataset: Any, parts: dict[str, object], read: _Read, state: str | None) -> None:
        self._dataset, self._read, self._inherited = dataset, read, state
        self._state = data_state.DataState(parts, data_state.SAMPLES_BYTES)
        self._unsent: list[_State] = []

    def __call__(self) -> Iterator[Any]:
        self._state.set_baseline()
        if self._inherited is not None:
            self._state.put(data_state.from_text(self._inherited))
        for item in self._read(self):
            yield from self._unsent
            self._unsent.clear()
            yield item
        yield from self._unsent

    def __iter__(self) -> Iterator[Any]:
        return self._noting_state(iter(self._dataset))

    def _noting_state(self, samples: Iterator[Any]) -> Iterator[Any]:
        for index, sample in enumerate(samples):
            if not index:
                self._note_state()
            yield sample
        self._note_state()

    def _note_state(self) -> None:
        if changes := self._state.changes():
            self._unsent.append(_State(data_state.as_text(changes)))


class _OneItem:
    """With `batch_size=None`, each item of the stream is a batch."""

    def __init__(self, convert: Any) -> None:
        self._convert = convert

    def __call__(self, items: list[Any]) -> Any:
        return self._convert(items[0])


class _OwnBatches:
    """Yields each batch with its size. All ranks draw the same numbers, so a stream may shuffle before it shards."""

    def __init__(self, collate: Any, reading: Pass, size: int, drop_last: bool) -> None:
        self._collate, self._key = collate, reading.key
        self._rank, self._size, self._least = reading.split.rank, size, size if drop_last else 1

    def __call__(self, dataset: Any) -> Iterator[Any]:
        seeds.seed_host(*self._key, "order")
        stream = iter(dataset)
        generators = {name: each for name, each in randomness.default_generators().items() if "cuda" not in name}
        for index in itertools.count():
            if len(samples := list(itertools.islice(stream, self._size))) < self._least:
                return
            drawn = randomness.read(generators)
            seeds.seed_host(*self._key, "collate", self._rank, index)
            yield len(samples), self._collate(samples)
            randomness.write(drawn, generators)  # the step has seeded them anew


def _too_short(what: str, place: str) -> Error:
    return Error(
        f"{what} the run had got to {place} of this epoch. "
        "Resume with the same data, or start a new run from these weights with initFrom."
    )


class _Deal:
    """Yields a fingerprint of the stream's start, and then this rank's batches."""

    def __init__(self, collate: Any, reading: Pass) -> None:
        self._collate = collate
        self._reading = reading

    def __call__(self, dataset: Any) -> Iterator[Any]:
        reading, split = self._reading, self._reading.split
        samples, start = self._samples(dataset), reading.position
        skipped = sum(1 for _ in itertools.islice(samples, start))
        size = split.global_batch_size if reading.training else split.batch_size
        chunk = list(itertools.islice(samples, size))
        yield fingerprint(chunk[:8])
        if skipped < start:
            yield _too_short(f"the dataset ends after {skipped} samples, but", f"sample {start}")
        while chunk:
            for share in self._shares(start, len(chunk)):
                seeds.seed_host(*reading.key, "collate", share.start)
                yield share, self._collate(chunk[share.start - start : share.stop - start])
            start += len(chunk)
            chunk = list(itertools.islice(samples, size))

    def _shares(self, start: int, count: int) -> list[Share]:
        split = self._reading.split
        if self._reading.training:
            return list(split.shares_of_step(start, count))
        index = start // split.batch_size
        ours = index % split.world_size == split.rank and (count == split.batch_size or not split.drop_last)
        return [Share(start, start + count)] if ours else []

    def _samples(self, dataset: Any) -> Iterator[Any]:
        seeds.seed_host(*self._reading.key, "order")
        stream = iter(dataset)
        for position in itertools.count():
            seeds.seed_host(*self._reading.key, position)
            try:
                yield next(stream)
            except StopIteration:
                return
