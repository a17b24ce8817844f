"""Removes the steps that a fault made a script repeat from its TensorBoard files, when the script ends.

TensorBoard's own remedy is a restart event, which drops every tag from one step on. That would destroy curves as soon
as one tag counts epochs, or is written at step 0 above the loop. So we rewrite the files instead. We do it at the end,
so that no recovery has to wait for it.
"""

import atexit
import collections
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpjob.trackers.own.memory import Entry, Memory

_TOPIC = "event files"
# A record is its length and that one's checksum, the event, and the event's checksum.
_HEAD_BYTES, _TAIL_BYTES = 12, 4

_Steps = dict[str, set[int]]


def drop_repeats_at_exit(module: ModuleType, memory: Memory) -> None:
    original = module.FileWriter.__init__
    attempt = os.urandom(4).hex()  # a second job in this output folder counts from 1 again
    writers: weakref.WeakSet[Any] = weakref.WeakSet()
    folders: set[Path] = set()

    @functools.wraps(original)
    def init(writer: Any, *args: Any, **kwargs: Any) -> None:
        original(writer, *args, **kwargs)
        with contextlib.suppress(Exception):
            if (file := Path(writer.event_writer._file_name)).is_file() and not memory.is_inherited:
                memory.add(_TOPIC, Entry(attempt, file.name))
                folders.add(file.parent.absolute())
                writers.add(writer)

    def at_exit() -> None:
        if memory.is_inherited or hasattr(sys, "last_value"):  # after a crash the next attempt must not wait
            return
        for folder in folders:
            with contextlib.suppress(Exception):
                if len(attempts := _files_by_attempt(folder, memory)) > 1:
                    for writer in writers:
                        with contextlib.suppress(OSError):  # it is closed
                            writer.flush()
                    drop_repeats(attempts)

    module.FileWriter.__init__ = init
    atexit.register(at_exit)


def _files_by_attempt(folder: Path, memory: Memory) -> list[list[Path]]:
    """Only this rank's. The folder may hold other jobs' files too."""
    present, files = {file.name for file in folder.iterdir()}, collections.defaultdict(list)
    for attempt, name in memory.entries(_TOPIC):
        if name in present:
            files[attempt].append(folder / name)
    return list(files.values())


def drop_repeats(attempts: Sequence[Sequence[Path]]) -> None:
    """Leaves each step of each tag in the files of one attempt."""
    written = [_steps_in(files) for files in attempts]
    owners: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for number, tags in enumerate(written):
        for tag, steps in tags.items():
            owners[tag].update(dict.fromkeys(steps - _replayed(steps, set(owners[tag])), number))
    for number, tags in enumerate(written):
        lost = {tag: {step for step in steps if owners[tag][step] != number} for tag, steps in tags.items()}
        if any(lost.values()):
            for file in attempts[number]:
                _rewrite(file, lost)


def _replayed(steps: set[int], earlier: set[int]) -> set[int]:
    """The later value counts, unless code above the loop wrote it and the resume then jumped over earlier steps."""
    last = max(steps)
    jumped = [step for step in earlier - steps if step < last or len(steps) == 1]
    limit = max(jumped, default=min(steps))
    return {step for step in steps & earlier if step < limit}


def _steps_in(files: Sequence[Path]) -> _Steps:
    steps: _Steps = collections.defaultdict(set)
    for file in files:
        for _, step, tags in _records(file):
            for tag in tags:
                steps[tag].add(step)
    return steps


def _rewrite(file: Path, lost: _Steps) -> None:
    copy = file.with_name(f".ddpjob-{os.urandom(4).hex()}")  # TensorBoard reads any name with "tfevents" in it
    try:
        with copy.open("wb") as output:
            for record, step, tags in _records(file):
                if not tags or not all(step in lost[tag] for tag in tags):
                    output.write(record)
        copy.replace(file)
    finally:
        copy.unlink(missing_ok=True)


def _records(file: Path) -> Iterator[tuple[bytes, int, list[str]]]:
    """Up to one that a kill has cut off. TensorBoard's reader is far slower, since it checks the sums in Python."""
    from tensorboard.compat.proto.event_pb2 import Event

    with file.open("rb") as source:
        left = os.fstat(source.fileno()).st_size
        while head := source.read(_HEAD_BYTES):
            length = int.from_bytes(head[:8], "little")
            if (left := left - _HEAD_BYTES - length - _TAIL_BYTES) < 0:
                return
            rest = source.read(length + _TAIL_BYTES)
            event = Event.FromString(rest[:length])
            yield head + rest, event.step, [value.tag for value in event.summary.value]
