"""A slot: a piece of shared memory that holds one snapshot, laid out as the files of a checkpoint.

Slots come in pairs, so that one keeps the last snapshot while the next is written. A worker writes the slot, and its
owner, usually the agent, commits it to storage. The two coordinate through single bytes at the slot's start. So a
snapshot waits for no other process, and a writer that is killed leaves a slot that is marked as empty.
"""

import enum
import json
import os
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ddpjob.linux.memory import PIECE_BYTES, memory_file
from ddpjob.storage import pulse
from ddpjob.storage.manifest import CHUNK_BYTES
from ddpjob.storage.stamps import Contents
from ddpjob.storage.stamps import Stamp as Stamp

# The label lists a file for each rank, and this is room for more than 16,000.
HEADER_BYTES = 2**20

_STATE, _PIN_FOR_STEP, _PIN_FOR_NAMES, _PIN_FOR_COPY, _LABEL = 0, 1, 2, 3, 8
_LENGTH = struct.Struct("<I")
# When the slot's commit last moved, and when a resume's read of the volume did. By `time.monotonic`, which all
# processes of a machine share, or 0 while there is none.
_MOMENT = struct.Struct("<d")
_COMMIT_MOVED, _READ_MOVED = HEADER_BYTES - _MOMENT.size, HEADER_BYTES - 2 * _MOMENT.size


class State(enum.IntEnum):
    EMPTY = 0
    # Fully copied, but not yet known to lie between two steps on rank 0. No run resumes from it.
    PROVISIONAL = 1
    WHOLE = 2
    # Copied after a fault. It becomes whole if the next attempt finds every rank's mark of that step.
    RESCUED = 3


@dataclass(frozen=True)
class Label:
    stamp: Stamp
    # Each file's offset and size.
    files: dict[str, tuple[int, int]]
    names: tuple[str, ...] = ()

    @property
    def end(self) -> int:
        return max(offset + size for offset, size in self.files.values())

    def as_bytes(self) -> bytes:
        return json.dumps([self.stamp.as_list(), self.files, self.names]).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Label":
        stamp, files, names = json.loads(data)
        return cls(Stamp.from_list(stamp), {name: (span[0], span[1]) for name, span in files.items()}, tuple(names))


class Slot:
    def __init__(self, file: int) -> None:
        self.file = file

    @classmethod
    def create(cls) -> "Slot":
        file = memory_file("ddpjob-snapshot")
        os.ftruncate(file, HEADER_BYTES)
        return cls(file)

    @property
    def size(self) -> int:
        return os.fstat(self.file).st_size

    @property
    def state(self) -> State:
        return State(self._byte(_STATE))

    @property
    def pinned_for_step(self) -> bool:
        return bool(self._byte(_PIN_FOR_STEP))

    @property
    def pinned_for_names(self) -> bool:
        return bool(self._byte(_PIN_FOR_NAMES))

    @property
    def pinned_for_copy(self) -> bool:
        """It is on its way to another node."""
        return bool(self._byte(_PIN_FOR_COPY))

    @property
    def pinned(self) -> bool:
        return any(os.pread(self.file, 2, _PIN_FOR_STEP))

    @property
    def label(self) -> Label:
        (length,) = _LENGTH.unpack(os.pread(self.file, _LENGTH.size, _LABEL))
        return Label.parse(os.pread(self.file, length, _LABEL + _LENGTH.size))

    @property
    def is_stuck(self) -> bool:
        """The volume has stopped answering its commit."""
        return self._is_long_ago(_COMMIT_MOVED)

    @property
    def has_stuck_read(self) -> bool:
        return self._is_long_ago(_READ_MOVED)

    def note_read(self, moves: bool) -> None:
        """Lets the agent see a worker that waits for a checkpoint's file, before any hang rule is armed."""
        os.pwrite(self.file, _MOMENT.pack(time.monotonic() if moves else 0), _READ_MOVED)

    def note_commit(self, moves: bool = True) -> None:
        """With False the commit has ended."""
        os.pwrite(self.file, _MOMENT.pack(time.monotonic() if moves else 0), _COMMIT_MOVED)

    def reserve(self, size: int) -> None:
        """Allocates now: shared memory is lazy, and answers a later shortage with SIGBUS."""
        if hasattr(os, "posix_fallocate"):
            for start in range(0, size, PIECE_BYTES):  # each call keeps others from writing the slot's header
                os.posix_fallocate(self.file, start, min(PIECE_BYTES, size - start))
        else:
            os.ftruncate(self.file, max(size, self.size))

    def clear(self) -> None:
        self._set(_STATE, State.EMPTY)

    def append(self, files: dict[str, tuple[int, int]], more: Mapping[str, bytes]) -> dict[str, tuple[int, int]]:
        """Writes `more` behind `files`, and returns the offset and size of all."""
        files, end = dict(files), max(offset + size for offset, size in files.values())
        for name, data in more.items():
            files[name] = end, len(data)
            end += self.write(data, end)
        return files

    def write(self, data: bytes | memoryview, offset: int) -> int:
        written = 0
        while written < len(data):
            written += os.pwrite(self.file, memoryview(data)[written:], offset + written)
        return written

    def publish(self, label: Label, state: State, commit_step: bool) -> None:
        text = label.as_bytes()
        os.pwrite(self.file, _LENGTH.pack(len(text)) + text, _LABEL)
        os.pwrite(self.file, bytes([state, commit_step, bool(label.names)]), _STATE)

    def confirm(self) -> None:
        if self.state is State.PROVISIONAL:
            self._set(_STATE, State.WHOLE)

    def pin_for_step(self, pinned: bool) -> None:
        self._set(_PIN_FOR_STEP, pinned)

    def pin_for_copy(self, pinned: bool) -> None:
        self._set(_PIN_FOR_COPY, pinned)

    def unpin_names(self) -> None:
        self._set(_PIN_FOR_NAMES, False)

    def contents(self) -> Contents:
        return {name: self._chunks(offset, size) for name, (offset, size) in self.label.files.items()}

    def _chunks(self, offset: int, size: int) -> Iterator[bytes]:
        for start in range(0, size, CHUNK_BYTES):
            yield os.pread(self.file, min(CHUNK_BYTES, size - start), offset + start)

    def _is_long_ago(self, offset: int) -> bool:
        moment: float = _MOMENT.unpack(os.pread(self.file, _MOMENT.size, offset))[0]
        return 0 < moment < time.monotonic() - pulse.SILENCE_SECONDS

    def _byte(self, offset: int) -> int:
        return os.pread(self.file, 1, offset)[0]

    def _set(self, offset: int, value: int) -> None:
        os.pwrite(self.file, bytes([value]), offset)


def any_pinned(slots: Sequence[Slot]) -> bool:
    """A commit is under way."""
    return any(slot.pinned for slot in slots)


def any_stuck(slots: Sequence[Slot]) -> bool:
    return any(slot.is_stuck for slot in slots)


def newest(slots: Sequence[Slot]) -> Slot | None:
    return max((slot for slot in slots if slot.state is State.WHOLE), key=recency, default=None)


def recency(slot: Slot) -> tuple[int, float]:
    stamp = slot.label.stamp
    return stamp.step, stamp.time
