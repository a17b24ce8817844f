"""The loaders that `prepare` returns."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ddpjob.errors import Error
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.order import batching_of
from ddpjob.frontends.loop.data.plan import Split
from ddpjob.frontends.loop.data.sources import Batches, Pass, source_for
from ddpjob.frontends.loop.data.transfer import on_device
from ddpjob.frontends.loop.roles import LoopSession
from ddpjob.session.group import Group


class Loader:
    def __init__(self, original: DataLoader[Any], group: Group, iterate: Callable[[Any], Iterator[Any]]) -> None:
        batching = batching_of(original)
        self._original = original
        self._group = group
        self._iterate = iterate
        self._source = source_for(original, group)
        self._split = Split(batching.batch_size, batching.batch_size, batching.drop_last, group.rank, group.size)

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

    def _read(self, reading: Pass) -> Batches:
        return on_device(self._source.batches(reading), self._group.device)

    def _length(self) -> int:
        if self._source.length is None:
            raise TypeError(f"the dataset {type(self._original.dataset).__name__} has no len()")
        return self._source.length


class EvaluationLoader(Loader):
    def __len__(self) -> int:
        """This rank's batches."""
        return len(self._split.evaluation_shares(self._length()))

    def batches(self, seed: int) -> Batches:
        return self._read(Pass(self._split, (seed, "evaluation"), epoch=0, training=False))


class TrainingLoader(Loader):
    may_be_empty = False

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
        super().__init__(original, group, iterate)
        full_size, self._min_size = sizes
        self._accumulate = accumulate
        self._follows_checkpoint = accumulate and global_batch_size is None
        self._session = session
        per_worker = self._split.batch_size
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

    def batches(self, key: seeds.Key, epoch: int, position: int) -> Batches:
        return self._read(Pass(self._split, key, epoch, training=True, position=position))

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._source.length, "global_batch_size": self.global_batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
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
