"""Keeps apart the runs that one script starts in turn, as in a k-fold. Each has its own session and its own folder.

A restarted script goes through its finished runs again. Each of those loads its last checkpoint in place of training.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.files import leave_file
from ddpjob.state.cursor import Cursor

# In a run's folder. It says that the script went on to its next run after a `break`, and where that was.
_LEFT_FILE = "left-loop"


@dataclass(frozen=True)
class EarlierRuns:
    folders: tuple[Path, ...] = ()
    # The job's status counts on from these.
    steps: int = 0
    inexact: str | None = None

    def plus(self, folder: Path, steps: int, inexact: str | None) -> "EarlierRuns":
        return EarlierRuns((*self.folders, folder.resolve()), self.steps + steps, inexact)

    def folder_for(self, chosen: Path) -> Path:
        is_taken = chosen.resolve() in self.folders
        return chosen / f"run-{len(self.folders) + 1}" if is_taken else chosen


def path_to_load(path: Path, shared: Path, own: Path) -> Path:
    """In a later run, `run.output_dir / "checkpoints/best"` would give the first run's weights without a word."""
    whole, first = path.absolute(), shared / "run-1"
    if own != shared and (whole == shared or whole.is_relative_to(shared / "checkpoints")):
        raise Error(
            f"several runs of this script share {shared}, so it is not clear whose weights {path} means. For this "
            f"run's, begin the path with own_dir in place of output_dir. For the first run's, begin it with {first}."
        )
    return shared / whole.relative_to(first) if whole.is_relative_to(first) and not first.exists() else path


def note_break(folder: Path, cursor: Cursor) -> None:
    leave_file(folder / _LEFT_FILE, _place(cursor))


def was_left_at(folder: Path, cursor: Cursor) -> bool:
    with contextlib.suppress(OSError):
        return (folder / _LEFT_FILE).read_text(errors="replace") == _place(cursor)
    return False


def _place(cursor: Cursor) -> str:
    return f"loop {cursor.loop}, step {cursor.step}\n"
