"""Finds out whether a rank that has skipped a batch has left the other ranks waiting in a collective.

Ranks that keep in step have started the same number of collectives at the same place in the script. So a rank that has
skipped something asks the others for their count, through the process group's store. They may be blocked in an
all-reduce, so a thread answers for them. An ordinary step needs no extra collective for this.
"""

import collections
import contextlib
import itertools
import json
import threading
import time
from typing import Any

import torch.distributed as dist

from ddpjob.session.group import Group

_ANSWER_SECONDS = 0.2
_PLACES_KEPT = 512
# One process may have several runs.
_runs = itertools.count()


class Lockstep:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._prefix = f"ddpjob/lockstep/{next(_runs)}/"
        self._process_group: Any = None
        # The places that this rank has passed, each with its count of collectives.
        self._passed: collections.deque[tuple[str, int]] = collections.deque(maxlen=_PLACES_KEPT)
        self._posting = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """From now on this rank answers, until `stop`."""
        if self._thread is None and self._group.size > 1 and dist.is_initialized():
            self._process_group = dist.group.WORLD
            self._stopping.clear()
            self._thread = threading.Thread(target=self._answer, name="ddpjob-lockstep", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """At the end of a loop, after which the store may be gone. A rank that asks later finds this one's answer."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join()
            with contextlib.suppress(RuntimeError):
                self._post()
            self._process_group = None

    def passes(self, place: str) -> None:
        """Every rank must pass the same places."""
        if self._thread is not None:
            self._passed.append((place, self._collectives()))

    def rank_left_waiting(self) -> int | None:
        """A rank that has started a collective before the place just passed, which this rank has not."""
        if self._thread is None:
            return None
        (place, own), store, pause = self._passed[-1], self._group.store, 0.0005
        self._post()
        store.set(self._prefix + "asked", "yes")
        unknown = set(range(self._group.size)) - {self._group.rank}
        while True:
            for rank in sorted(unknown):
                if store.check([key := f"{self._prefix}{rank}"]):
                    now, passed = json.loads(store.get(key))
                    if passed.get(place, now) > own:
                        return rank
                    unknown -= {rank} if place in passed else set()
            if not unknown:
                return None
            time.sleep(pause := min(2 * pause, _ANSWER_SECONDS / 4))

    def _collectives(self) -> int:
        return int(self._process_group._get_sequence_number_for_group())

    def _post(self) -> None:
        with self._posting:
            now = self._collectives()  # first, so that no place can lie between the two readings
            self._group.store.set(f"{self._prefix}{self._group.rank}", json.dumps([now, dict(self._passed.copy())]))

    def _answer(self) -> None:
        seen = posted = None
        with contextlib.suppress(RuntimeError):  # the store has gone with another rank
            while not self._stopping.wait(_ANSWER_SECONDS):
                before, seen = seen, (self._collectives(), self._passed[-1] if self._passed else None)
                if seen == before != posted and self._group.store.check([self._prefix + "asked"]):
                    self._post()
                    posted = seen
