"""The board: a small shared file through which the ranks of a node divide the work of copying a snapshot.

The rank that takes the snapshot posts an order there, and copies its own portion. It then copies every portion that no
other rank has taken, so it never depends on their help. A rank holds a lock on the portion that it is copying, and the
kernel releases that lock if the rank dies.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

MAX_PORTIONS = 256
TICKET_BYTES = 16
# One byte for each portion comes first. It says that the portion is done, and is what a rank locks.
_TICKET, _ORDER = MAX_PORTIONS, MAX_PORTIONS + TICKET_BYTES
_POLL_SECONDS = 0.0002


class Order(NamedTuple):
    slot: int
    slot_bytes: int
    # Of the tensors' types and shapes.
    digest: int
    # In the slot, for each tensor. None for one that the snapshot leaves out.
    offsets: list[int | None]
    # The copy may run beside the next step.
    is_beside: bool


class Board:
    def __init__(self, file: int) -> None:
        self.file = file

    def post(self, ticket: bytes, order: Order | None) -> None:
        """Waits until no rank copies for an earlier order. None tells the ranks that there is nothing to do."""
        text = json.dumps(order).encode()
        with self._locked(0, _ORDER):
            os.ftruncate(self.file, 0)
            os.pwrite(self.file, bytes(MAX_PORTIONS) + ticket + text, 0)

    def order_for(self, ticket: bytes, seconds: float) -> Order | None:
        """Waits that long for it."""
        deadline = time.monotonic() + seconds
        while not self.is_for(ticket):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        with self._locked(_TICKET, 1):
            text = os.pread(self.file, os.fstat(self.file).st_size, _ORDER) if self.is_for(ticket) else b"null"
        fields = json.loads(text)
        return fields and Order(*fields)

    def is_for(self, ticket: bytes) -> bool:
        return os.pread(self.file, TICKET_BYTES, _TICKET) == ticket

    def do(self, ticket: bytes, portion: int, copy: Callable[[int], None]) -> None:
        """Returns once that portion is done, by this rank or another."""
        with self._locked(portion, 1):
            if self.is_for(ticket) and not os.pread(self.file, 1, portion)[0]:
                copy(portion)
                os.pwrite(self.file, b"\1", portion)

    @contextlib.contextmanager
    def _locked(self, start: int, length: int) -> Iterator[None]:
        fcntl.lockf(self.file, fcntl.LOCK_EX, length, start)
        try:
            yield
        finally:
            fcntl.lockf(self.file, fcntl.LOCK_UN, length, start)
