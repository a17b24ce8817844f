"""The loaders that `run.prepare` returns in place of a script's `DataLoader`.

Each gives this rank its part of the data, on its device. A training loader can also start in the middle of an epoch,
which is what a resume needs.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.memory import Memory
from ddpjob.frontends.loop.data.order import batch_size_of, makes_own_batches
from ddpjob.frontends.loop.data.plan import Split
from ddpjob.frontends.loop.data.sources import Batches, IndexedSource, Pass, ShardSource
from ddpjob.frontends.loop.data.streams import StreamShardSource, StreamSource
from ddpjob.frontends.loop.data.transfer import on_device
from ddpjob.frontends.loop.roles import LoopSession
from ddpjob.session.group import Group


class Loader:
    def __init__(
        self, original: DataLoader[Any], group: Group, iterate: Callable[[Any], Iterator[Any]], sharded: bool = False
    ) -> None:
        batch_size, drop_last = batch_size_of(original)
        self._original = original
        self._group = group
        self._iterate = iterate
        self._source: IndexedSource | StreamSource
        if isinstance(original.dataset, IterableDataset):
            self._source = (StreamShardSource if sharded else StreamSource)(original, group)
        else:
            self._source = (ShardSource if sharded else IndexedSource)(original, group)
        self._split = Split(batch_size, batch_size, drop_last, group.rank, group.size)
        self.memory = Memory(original, self._source, group)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `batch_size` and the like, and `sampler`, whose `set_epoch` is then harmless."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    @property
    def has_length(self) -> bool:
        return self._source.length is not None

    @property
    def may_differ_by_rank(self) -> bool:
        """Whether the state of its sampler and its dataset may."""
        return self._source.may_differ_by_rank

    @property
    def replays(self) -> bool:
        """A resume fetches the epoch's earlier batches again."""
        return self._source.replays

    def _read(self, reading: Pass) -> Batches:
        return on_device(self._source.batches(reading), self._group.device, self._original.pin_memory)

    def _length(self) -> int:
        if self._source.length is None:
            raise TypeError(f"the loader of the dataset {type(self._original.dataset).__name__} has no len()")
        return self._source.length


class EvaluationLoader(Loader):
    def __len__(self) -> int:
        """This rank's batches."""
        if isinstance(self._source, ShardSource | StreamShardSource) and self._source.own_length is not None:
            return self._source.own_length
        return len(self._split.evaluation_shares(self._length()))

    def batches(self, seed: int) -> Batches:
        return self._read(Pass(self._split, (seed, "evaluation"), epoch=0, training=False))


class TrainingLoader(Loader):
    may_be_empty = sharded = False

    def __init__(
        self,
        original: DataLoader[Any],
        group: Group,
        iterate: Callable[[Any], Iterator[Any]],
        global_batch_size: int | None,
        accumulate: bool,
        sizes: tuple[int, int],
        session: LoopSession,
    ) -> None:
        """`sizes` are the job's workers at its first start, and the fewest that it may have."""
        super().__init__(original, group, iterate, self.sharded)
        full_size, self._min_size = sizes
        self._accumulate = accumulate
        self._follows_checkpoint = accumulate and global_batch_size is None
        self._session = session
        per_worker = self._split.batch_size
        if global_batch_size and makes_own_batches(original):
            raise Error(
                "this loader makes its own batches, so global_batch_size cannot count its samples. Leave that out: "
                "a step then takes one batch for each worker of the job's first start."
            )
        self._set_global_batch(global_batch_size or per_worker * (full_size if accumulate else group.size))
        if not accumulate and self.global_batch_size > per_worker * self._min_size and global_batch_size:
            raise Error(
                f"global_batch_size={global_batch_size} is more than {self._min_size} worker(s) with "
                f"batch_size={per_worker} can do at once. Leave out accumulate=False or global_batch_size."
            )
        if self._source.length is not None and not len(self):
            raise Error(
                f"the training loader has {self._source.length} samples, which make no step with a global batch of "
                f"{self.global_batch_size}. Give it more data, a smaller batch, or drop_last=False."
            )

    def __len__(self) -> int:
        """Steps in an epoch, which is the same at every size. A schedule can be built on it."""
        return self._steps_in(self._length())

    def steps_left(self, epochs: int, position: int) -> int | None:
        """Of `epochs`, the first of which is at `position`. None for a stream without a length."""
        if self._source.length is None:
            return None
        return self._steps_in(self._source.length - position) + (epochs - 1) * len(self)

    @property
    def global_batch_size(self) -> int:
        return self._split.global_batch_size

    @property
    def accumulates(self) -> bool:
        return self.global_batch_size > self._split.batch_size * self._group.size

    @property
    def why_accumulate(self) -> str | None:
        at_once = self._split.batch_size * self._min_size
        if not self._accumulate or self.global_batch_size <= at_once:
            return None
        when = "has" if self._min_size == self._group.size else "may shrink to"
        return (
            f"the global batch is {self.global_batch_size}, but this job {when} {self._min_size} worker(s) "
            f"with batch_size={self._split.batch_size}"
        )

    def batches_before(self, position: int) -> int:
        """How often the loop's body runs up to there."""
        return self._split.micro_batches_before(position)

    def batches(self, key: seeds.Key, epoch: int, position: int) -> Batches:
        return self._read(Pass(self._split, key, epoch, training=True, position=position))

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._source.length, "global_batch_size": self.global_batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if ("shards" in state) != self.sharded:
            raise ValueError(f"the loader was prepared with sharded={not self.sharded}")
        if state["length"] != self._source.length:
            raise ValueError(f"the dataset's length was {state['length']} and is now {self._source.length}")
        stored = state["global_batch_size"]
        if self._follows_checkpoint and stored != self.global_batch_size:
            self._session.log.info("keeping this run's global batch of %d; global_batch_size= would change it", stored)
            self._set_global_batch(stored)
        elif stored != self.global_batch_size:
            self._session.admit(f"the global batch was {stored} and is now {self.global_batch_size}")

    def _steps_in(self, length: int) -> int:
        return self._split.steps_in(length)

    def _set_global_batch(self, size: int) -> None:
        self._split = dataclasses.replace(self._split, global_batch_size=size)


class ShardedLoader(TrainingLoader):
    """Each rank has its own data, and a position counts each rank's batches."""

    sharded = True

    def __init__(
        self,
        original: DataLoader[Any],
        group: Group,
        iterate: Callable[[Any], Iterator[Any]],
        global_batch_size: int | None,
        accumulate: bool,
        sizes: tuple[int, int],
        session: LoopSession,
    ) -> None:
        if sizes[1] < group.size:
            raise Error(
                f"sharded=True ties the data to {group.size} workers, and this job may shrink to {sizes[1]}. Give it a "
                "fixed number of nodes, or build the same loader over all the data on every rank."
            )
        batch_sizes = group.exchange(batch_size_of(original)[0])
        if len(set(batch_sizes)) > 1:
            raise Error(f"the ranks' loaders have batch_size={batch_sizes}. Give them all the same.")
        at_once = batch_sizes[0] * group.size
        if global_batch_size and global_batch_size % at_once:
            raise Error(
                f"with sharded=True each rank reads whole batches, so global_batch_size={global_batch_size} must be a "
                f"multiple of {at_once}: batch_size times the {group.size} worker(s)."
            )
        super().__init__(original, group, iterate, global_batch_size, accumulate, (group.size, group.size), session)

    def batches_before(self, position: int) -> int:
        return position

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "shards": self._group.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        was, now = state.get("shards"), self._group.size
        if was in (None, now):
            super().load_state_dict(state)
        elif self._session.cursor.position:
            raise ValueError(f"it is in the middle of {was} workers' shards, and {now} worker(s) have other ones")
        else:
            self._session.admit(f"the data had {was} shards and now has {now}, so the batches differ")

    def _steps_in(self, length: int) -> int:
        return -(-length // self._split.batches_per_rank)
