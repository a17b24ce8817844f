"""Works out which samples of a step each rank takes, and in how many micro-batches.

A step trains on one global batch. If the ranks cannot take it at once, each takes its part in several micro-batches and
accumulates the gradients. This module is plain arithmetic, and touches no data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Share(NamedTuple):
    """One rank's part of one micro-batch, as positions in the epoch's order."""

    start: int
    stop: int
    # What makes the average of the ranks' mean losses the mean over the step. 0 marks a stand-in.
    weight: float = 1.0
    micro_batch: int = 0
    is_last: bool = True
    # Where the cursor stands once the step is finished.
    step_end: int = 0
    # Its samples, where a position is a whole batch.
    size: int = 0

    @property
    def samples(self) -> int:
        return self.size or self.stop - self.start if self.weight else 0


@dataclass(frozen=True)
class Split:
    batch_size: int
    global_batch_size: int
    drop_last: bool
    rank: int
    world_size: int

    def steps_in(self, length: int) -> int:
        return length // self.global_batch_size if self.drop_last else -(-length // self.global_batch_size)

    def training_shares(self, length: int, position: int) -> Iterator[Share]:
        for start in range(position, length, self.global_batch_size):
            yield from self.shares_of_step(start, min(self.global_batch_size, length - start))

    def shares_of_step(self, start: int, count: int) -> Iterator[Share]:
        """Parts differ by one sample at most. They have two or more where they can, since batch norm refuses one."""
        if self.drop_last and count < self.global_batch_size:
            return
        micro_batches = -(-count // (self.batch_size * self.world_size))
        parts = max(-(-count // self.batch_size), min(micro_batches * self.world_size, count // 2))
        size, larger = divmod(count, parts)
        for index in range(micro_batches):
            part = index * self.world_size + self.rank
            first, own = start + part * size + min(part, larger), size + (part < larger) if part < parts else 0
            span = (first, first + own) if own else (start, start + min(count, self.batch_size))
            yield Share(*span, own * self.world_size / count, index, index == micro_batches - 1, start + count)

    def micro_batches_before(self, position: int) -> int:
        steps, at_once = -(-position // self.global_batch_size), self.batch_size * self.world_size
        return steps * -(-self.global_batch_size // at_once)

    @property
    def batches_per_rank(self) -> int:
        """In one step, where each rank brings its own."""
        return self.global_batch_size // (self.batch_size * self.world_size)

    def shard_shares(self, sizes: Sequence[Sequence[int]], position: int) -> Iterator[Share]:
        """`sizes` are those of each rank's batches. The epoch lasts until the longest shard ends."""
        for start in range(position, max(map(len, sizes)), self.batches_per_rank):
            yield from self.shard_step([each[start : start + self.batches_per_rank] for each in sizes], start)

    def shard_step(self, sizes: Sequence[Sequence[int]], start: int) -> Iterator[Share]:
        own, micro_batches, count = sizes[self.rank], max(map(len, sizes)), sum(map(sum, sizes))
        for index in range(micro_batches):
            size, is_last = own[index] if index < len(own) else 0, index == micro_batches - 1
            weight = size * self.world_size / count
            yield Share(start + index, start + index + 1, weight, index, is_last, start + micro_batches, size)

    def evaluation_shares(self, length: int) -> list[Share]:
        """The batches of a single process, dealt out in runs: gathered results are then in the dataset's order."""
        batches = length // self.batch_size if self.drop_last else -(-length // self.batch_size)
        first, last = (-(-rank * batches // self.world_size) for rank in (self.rank, self.rank + 1))
        return [
            Share(index * self.batch_size, min(length, (index + 1) * self.batch_size)) for index in range(first, last)
        ]
