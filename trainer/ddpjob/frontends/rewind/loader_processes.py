"""Carries random state between a worker and its DataLoader's subprocesses, so that it can be saved and restored.

A process sends its state back with each batch, and can be given a state with the request for a batch. Both use
pickling: a `Request` unpickles as the plain index, and an answer as the plain batch. So the loader's own code sees
nothing new, and this also works with processes that were started before `ddpjob.protect`.
"""

import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ddpjob.frontends.rewind import data_state, loader_parts
from ddpjob.state import randomness

States = dict[str, str]

# Among the states: what fetching has changed in the dataset.
_ATTRIBUTES = "attributes"


class Inbox:
    """The state of a process after each batch of one pass, by the batch's number."""

    def __init__(self) -> None:
        self.states: dict[int, States] = {}
        _INBOXES[id(self)] = self


_INBOXES: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()


class Ticket(NamedTuple):
    inbox: int
    batch: int


class Request:
    def __init__(self, ticket: Ticket, index: Any, states: States | None) -> None:
        """The process takes on `states` before it loads the batch."""
        self._arguments = ticket, index, states

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_request, self._arguments


class _Answer:
    def __init__(self, ticket: Ticket, batch: Any, states: States) -> None:
        self._arguments = ticket, batch, states

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_answer, self._arguments


class _Process:
    """In a loader's process."""

    def __init__(self, dataset: object) -> None:
        self.ticket: Ticket | None = None
        self.generators = loader_parts.generators_in(dataset)
        self.watch = data_state.FetchWatch({"dataset": dataset})
        fetch: Callable[[Any, Any], Any] = _MapDatasetFetcher.fetch

        def fetch_with_states(fetcher: Any, index: Any) -> Any:
            ticket, self.ticket = self.ticket, None  # the dataset may read a loader of its own
            if ticket is None:
                return fetch(fetcher, index)
            self.watch.before_fetch()
            batch = fetch(fetcher, index)
            self.watch.after_fetch()
            return _Answer(ticket, batch, {**randomness.read(), **self._own_states()})

        _MapDatasetFetcher.fetch = fetch_with_states  # type: ignore[method-assign]
        # The states can fill the pipe. A process whose parent was killed would then wait for ever to send them.
        multiprocessing.util.Finalize(None, _exit_if_orphaned, args=(os.getppid(),), exitpriority=0)

    def _own_states(self) -> States:
        states = randomness.read(self.generators)
        if self.watch.has_changed:
            states[_ATTRIBUTES] = data_state.as_text(self.watch.state.changes())
        return states


def _exit_if_orphaned(parent: int) -> None:
    if os.getppid() != parent:
        os._exit(0)


@functools.cache
def _this_process() -> _Process:
    return _Process(getattr(get_worker_info(), "dataset", None))


def _take_request(ticket: Ticket, index: Any, states: States | None) -> Any:
    process = _this_process()
    process.ticket = ticket
    if states is not None:
        randomness.write(states)
        randomness.write(states, process.generators)
        if _ATTRIBUTES in states:
            process.watch.state.put(data_state.from_text(states[_ATTRIBUTES]))
            process.watch.has_changed = True
    return index


def _take_answer(ticket: Ticket, batch: Any, states: States) -> Any:
    if (inbox := _INBOXES.get(ticket.inbox)) is not None:
        inbox.states[ticket.batch] = states
    return batch
