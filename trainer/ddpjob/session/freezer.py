"""Writes a model's frozen weights to the volume once, so that snapshots and checkpoints can leave them out.

`Freezer` knows nothing about a model itself. That is kept in the model's `FrozenPart` (see `state/frozen.py`), which
belongs to the registry and is dropped with it.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator

from ddpjob.state import layout
from ddpjob.state.frozen import FrozenPart
from ddpjob.storage.frozen_folder import RENEW_SECONDS, FrozenFolder
from ddpjob.storage.manifest import FileRecord

_MAY_BE_LOST = (
    "the script edits single values of a frozen parameter through .data, and the run has resumed from a snapshot that "
    "may lack such an edit. Edit the parameter itself under torch.no_grad(), or make it a buffer"
)


class Freezer:
    def __init__(
        self, folder: FrozenFolder, report_problem: Callable[[str], None], admit: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._report_problem = report_problem
        self._admit = admit
        self._reads_all = False

    @contextlib.contextmanager
    def reading_all(self) -> Iterator[None]:
        """Within this, a snapshot is checked as a commit is."""
        self._reads_all = True
        try:
            yield
        finally:
            self._reads_all = False

    def before_capture(self, parts: Iterable[FrozenPart], thorough: bool) -> float:
        """Brings the parts' references up to date. Returns the seconds that a usual snapshot will not take."""
        extra, thorough = 0.0, thorough or self._reads_all
        for part in parts:
            started, file = time.perf_counter(), part.file
            if part.look(thorough) and file is not None:
                self._folder.note_edit(file)
                if part.history.resumed_sampled:
                    self._admit(_MAY_BE_LOST)
            if not thorough:  # every snapshot takes such a look
                started = time.perf_counter()
            self._keep_file(part, thorough)
            extra += time.perf_counter() - started
        return extra

    def after_resume(self, parts: Iterable[FrozenPart]) -> None:
        """Another rank, or a commit that a fault cut short, may have found an edit that the stored state lacks."""
        for part in parts:
            if part.file is not None and part.history.is_sampled and self._folder.was_edited(part.file):
                self._admit(_MAY_BE_LOST)

    def _keep_file(self, part: FrozenPart, thorough: bool) -> None:
        now = time.monotonic()
        if part.file is not None:
            if not thorough and part.renewed_at is not None and now < part.renewed_at + RENEW_SECONDS:
                return
            if not self._folder.renew(part.file):
                part.references = {}
        if part.file is None and (thorough or not part.was_refused):
            try:
                part.set_aside(self._put)
            except OSError as error:
                part.was_refused = True
                self._report_problem(
                    f"the frozen weights could not be written to {self._folder.path}: {error.strerror}. Until they "
                    "are, each snapshot and checkpoint holds a copy. "
                    "Free some space on the volume, or make it writable."
                )
        part.renewed_at = now
        if part.file is not None and self._folder.was_edited(part.file):
            part.history.is_wary = True

    def _put(self, tensors: layout.Tensors) -> FileRecord:
        return self._folder.put(functools.partial(layout.chunks, tensors))
