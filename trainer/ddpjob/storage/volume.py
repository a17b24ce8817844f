"""Commits to a store, and remembers how that went."""

from collections.abc import Callable

from ddpjob.errors import Error
from ddpjob.storage.store import Contents, Stamp, Store
from ddpjob.wire.protocol import Checkpoint


class Volume:
    """A refusal is reported and never raised: training goes on."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self.store = store
        self.warn = warn
        self.last: Checkpoint | None = None
        self.problem: str | None = None

    def write(self, stamp: Stamp, contents: Contents, name: str | None = None) -> None:
        try:
            if name is not None:
                self.store.commit_named(name, stamp, contents)
                return
            step, folder = self.store.commit(stamp, contents)
            self.last = Checkpoint(step, str(folder))
            self.problem = None
        except (OSError, Error) as error:
            self.problem = (
                f"the checkpoint {f'{name!r} ' if name else ''}of step {stamp.step} could not be written to "
                f"{self.store.folder}: {getattr(error, 'strerror', error)}. Earlier checkpoints are intact. "
                "Free some space on the volume, or make it writable."
            )
            self.warn(self.problem)
