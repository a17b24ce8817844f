"""Tracks one pass over a DataLoader, so that a resume can jump to a batch without loading most of those before it."""

import itertools
from collections.abc import Callable
from typing import Any, Protocol, TypedDict

from torch.utils.data import IterableDataset

from ddpjob.frontends.rewind.loader_processes import Inbox, Request, States, Ticket

# Batches before the wanted one that are really loaded. A wrapper such as Accelerate's reads one ahead.
_RUN_UP = 4


class Jump(TypedDict):
    # A multiple of the number of processes, so that each process gets the batches that it got before.
    to: int
    # By process, before that batch.
    states: list[States]


class Reader(Protocol):
    @property
    def is_open(self) -> bool: ...


class Pass:
    def __init__(self, loader: Any, key: str | None, start_states: dict[int, States], safe_points: int) -> None:
        """`start_states` are for the loader's processes, and `safe_points` is how many the run has passed.

        Without a `loader`, the pass is only counted.
        """
        self.key = key
        self.processes: int = 0 if loader is None else loader.num_workers
        self.batches_given = 0
        self.is_exhausted = False
        self.safe_points_before = safe_points
        # The guarded loop that reads it.
        self.reader: Reader | None = None
        self.jump: Jump | None = None
        self.doubt = _doubt_about(loader) if self.processes else None
        self._has_indices = loader is not None and not isinstance(loader.dataset, IterableDataset) and not self.doubt
        self._requested = 0
        self._to_send = dict(start_states)
        self._start_states = start_states
        self._inbox = Inbox()
        # After a jump, the batches that were left out are given as repeats of this one, so that all counts stay right.
        self._stand_in: Any = None
        self._repeats = 0

    @property
    def is_open(self) -> bool:
        return not self.is_exhausted and self.reader is not None and self.reader.is_open

    @property
    def is_loading(self) -> bool:
        """Its next batch is no stand-in."""
        return not self._repeats

    def next_index(self, indices: Any) -> Any:
        jump, group = self.jump, self.processes or 1
        if jump is not None and self._requested and not self._requested % group:
            self.jump, self._repeats = None, max(0, jump["to"] - self._requested)
            if self._repeats:
                next(itertools.islice(indices, self._repeats - 1, None))
                self._requested, self._to_send = jump["to"], dict(enumerate(jump["states"]))
        index, number = next(indices), self._requested
        self._requested += 1
        if not self.processes or not self._has_indices:
            return index
        return Request(Ticket(id(self._inbox), number), index, self._to_send.pop(number % group, None))

    def next_batch(self, load: Callable[[Any], Any], iterator: Any) -> Any:
        if self._repeats:
            self._repeats -= 1
            batch = self._stand_in
        else:
            try:
                batch = load(iterator)
            except StopIteration:
                self.is_exhausted = True
                raise
        self._stand_in = batch if self._repeats else None
        if self.processes:
            self._inbox.states.pop(self.batches_given - 3 * self.processes - _RUN_UP - 1, None)
        self.batches_given += 1
        return batch

    def way_back(self) -> Jump | None:
        """To a little before the last batch. Each process must still get a real one after it."""
        group = max(1, self.processes)
        to = (self.batches_given - _RUN_UP - group) // group * group
        numbers = range(to - self.processes, to)
        if to <= 0 or not self._has_indices or not all(number in self._inbox.states for number in numbers):
            return None
        return Jump(to=to, states=[self._inbox.states[number] for number in numbers])

    def last_states(self, iterator: Any) -> dict[int, States]:
        """Of each persistent process, once it has worked off the requests that a `break` has left it."""
        while self._has_indices and iterator._tasks_outstanding:
            number, batch = iterator._get_data()
            iterator._tasks_outstanding -= 1
            iterator._task_info[number] += (batch,)
        arrived = sorted(self._inbox.states.copy().items())
        return {**self._start_states, **{number % self.processes: states for number, states in arrived}}


def _doubt_about(loader: Any) -> str | None:
    if not getattr(loader, "in_order", True):
        return "a DataLoader with in_order=False gives its batches in another order each time"
    if loader.persistent_workers and isinstance(loader.dataset, IterableDataset):
        return "a stream in persistent loader processes has state that cannot be saved. Use persistent_workers=False"
    return None
