"""Reads one rank's batches from a map-style dataset, starting at any position in the epoch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.fetch import Fetch, Request, fetching_parts
from ddpjob.frontends.loop.data.order import Indices, Order, batch_size_of
from ddpjob.frontends.loop.data.plan import Share, Split
from ddpjob.frontends.loop.data.processes import Processes
from ddpjob.frontends.rewind.data_state import FetchWatch
from ddpjob.session.group import Group

Batches = Iterator[tuple[Share, Any]]
_Plan = Iterator[tuple[Share, Request]]


@dataclass(frozen=True)
class Pass:
    """One reading of a dataset."""

    split: Split
    # All random state of the pass derives from this.
    key: seeds.Key
    epoch: int
    training: bool
    position: int = 0


class IndexedSource:
    """Every rank has the whole dataset, and fetches its part of each step."""

    sharded = False

    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        self._loader, self._group = loader, group
        self._order = Order(loader, group, self.sharded)
        self.length = self._order.length
        self._fetch = Fetch(loader)
        # Fetching changes the dataset, so a resume must fetch the epoch's earlier batches again.
        self.replays = False
        self.processes = None
        if loader.num_workers and not self._fetch.indexes_whole_batches:
            self.processes = Processes(loader, group, self._fetch)

    @property
    def may_differ_by_rank(self) -> bool:
        """Whether its state may."""
        is_plain = self._fetch.is_plain and type(self._loader.collate_fn).__name__ == "function"
        return self.sharded or not is_plain

    def batches(self, reading: Pass) -> Batches:
        order = self._order.of_epoch(reading.key, reading.epoch)
        plan, earlier = self._plan(order, reading, reading.position), []
        if self.replays and reading.position:
            whole = self._plan(order, reading, 0)
            earlier = list(itertools.takewhile(lambda each: each[0].step_end <= reading.position, whole))
        ours, ahead = itertools.tee(itertools.chain(earlier, plan))
        requests = (request for _, request in ahead)
        batches = self._fetch_all(requests) if self.processes is None else self.processes.fetch_all(requests)
        pairs = zip((share for share, _ in ours), batches, strict=True)
        for _ in earlier:
            next(pairs)
        return pairs if self.processes is None else self._noting_state(pairs, self.processes)

    def _plan(self, order: Indices, reading: Pass, position: int) -> _Plan:
        split = reading.split
        shares = (
            split.training_shares(len(order), position) if reading.training else split.evaluation_shares(len(order))
        )
        if (sizes := self._order.sizes_in(order)) is None:
            return ((share, Request(order[share.start : share.stop], reading.key, share.start)) for share in shares)
        return self._whole_batches(iter(shares), order, sizes, reading, position)

    def _whole_batches(
        self, shares: Iterator[Share], order: Indices, sizes: list[int], reading: Pass, position: int
    ) -> _Plan:
        offsets = [0, *itertools.accumulate(sizes)]
        for share in shares:
            size = sizes[share.start]
            if reading.training and share.weight:
                first = share.start - (share.start - position) % reading.split.global_batch_size
                weight = size * reading.split.world_size / (offsets[share.step_end] - offsets[first])
                share = share._replace(weight=weight, size=size)
            yield share, Request(self._order.at(order, share.start, share.stop), reading.key, offsets[share.start])

    def _fetch_all(self, requests: Iterator[Request]) -> Iterator[Any]:
        return map(self._fetch, requests) if self._fetch.indexes_whole_batches else self._watched(requests)

    def _watched(self, requests: Iterator[Request]) -> Iterator[Any]:
        watch = FetchWatch(fetching_parts(self._loader))
        for request in requests:
            watch.before_fetch()
            batch = self._fetch(request)
            watch.after_fetch()
            self.replays |= watch.has_changed
            yield batch

    def _noting_state(self, pairs: Batches, processes: Processes) -> Batches:
        for pair in pairs:
            self.replays |= processes.have_state
            yield pair


class ShardSource(IndexedSource):
    """Each rank has a dataset of its own, and reads it in its loader's own batches. A position counts those."""

    sharded = True

    def __init__(self, loader: DataLoader[Any], group: Group) -> None:
        super().__init__(loader, group)
        self._batch_size, self._drop_last = batch_size_of(loader)
        self.own_length = None if self.length is None else len(self._starts(self.length))
        self._lengths = group.exchange(self.own_length)
        self.length = None if None in self._lengths else max(self._lengths)

    def _plan(self, order: Indices, reading: Pass, position: int) -> _Plan:
        """Collective in training."""
        starts, size = self._starts(len(order)), self._batch_size
        sizes = self._order.sizes_in(order) or [min(size, len(order) - start) for start in starts]
        offsets, key = [0, *itertools.accumulate(sizes)], (*reading.key, "rank", self._group.rank)
        if reading.training:
            all_sizes = self._group.exchange(sizes)
            refuse_empty_shards([len(each) for each in all_sizes])
            shares = reading.split.shard_shares(all_sizes, position)
        else:
            shares = (Share(index, index + 1) for index in range(len(sizes)))

        def request(index: int) -> Request:
            return Request(self._order.at(order, starts[index], starts[index] + size), key, offsets[index])

        return ((share, request(share.start if share.weight else 0)) for share in shares)

    def _starts(self, length: int) -> range:
        return range(0, length - (self._batch_size - 1) * self._drop_last, self._batch_size)


def refuse_empty_shards(batches: list[int]) -> None:
    if 0 in batches:
        raise Error(
            f"the shard of rank {batches.index(0)} gives no batch, and a rank needs one to take part in a step. "
            "Spread the data over all ranks, start fewer workers, or use drop_last=False."
        )
