"""Remembers the run ids, folders and files that a rank's trackers chose, so that later attempts can reuse them.

The record is a JSON file in the job's output folder.
"""

import collections
import contextlib
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ddpjob.files import replace_file

FOLDER = ".trackers"


class Entry(NamedTuple):
    label: str
    value: str


class Memory:
    """A list of entries for each topic. A script runs from the top in every attempt, so it asks for them in order."""

    def __init__(self, output_dir: Path, rank: int) -> None:
        self._output_dir, self._working_dir = output_dir.absolute(), Path.cwd()
        self._file = self._output_dir / FOLDER / f"rank-{rank}.json"
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._topics: dict[str, list[Entry]] | None = None
        self._next: collections.Counter[str] = collections.Counter()

    @property
    def is_inherited(self) -> bool:
        """A script's forks would all be given the same next entry."""
        return os.getpid() != self._pid

    def entries(self, topic: str) -> list[Entry]:
        with self._lock:
            if self._topics is None:
                self._topics = self._read()
            return self._topics.setdefault(topic, [])

    def add(self, topic: str, entry: Entry) -> None:
        with self._lock, contextlib.suppress(OSError):  # the checkpoints report a full volume
            self.entries(topic).append(entry)
            self._file.parent.mkdir(exist_ok=True)
            replace_file(self._file, json.dumps(self._topics, indent=1))

    def recall(self, topic: str, label: str = "") -> str | None:
        """The next value, or that of a later entry with this label: a script may skip the runs that it has finished.

        A label that is not found decides nothing, since it may hold the time.
        """
        with self._lock:
            entries, start = self.entries(topic), self._next[topic]
            index = next((at for at in range(start, len(entries)) if label and entries[at].label == label), start)
            if index >= len(entries):
                return None
            self._next[topic] = index + 1
            return entries[index].value

    def remember(self, topic: str, value: str, label: str = "") -> None:
        """After `recall` has found nothing."""
        with self._lock:
            self.add(topic, Entry(label, value))
            self._next[topic] = len(self.entries(topic))

    def choose(self, topic: str, make: Callable[[], str], label: str = "") -> str:
        with self._lock:
            if (value := self.recall(topic, label)) is None:
                self.remember(topic, value := make(), label)
            return value

    def put_back(self, topic: str) -> None:
        """The last value was not used."""
        with self._lock:
            self._next[topic] -= 1

    def name_of(self, path: str) -> str:
        """The same in every pod, wherever its working directory is and the output folder is mounted."""
        for name, folder in (("$DDPJOB_OUTPUT_DIR", self._output_dir), (".", self._working_dir)):
            if Path(path).is_relative_to(folder):
                return str(name / Path(path).relative_to(folder))
        return str(Path(path))

    def _read(self) -> dict[str, list[Entry]]:
        try:
            stored = json.loads(self._file.read_bytes())
            return {topic: [Entry(*map(str, entry)) for entry in entries] for topic, entries in stored.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
