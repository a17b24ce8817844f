"""Commits checkpoints to a `Store`, and remembers the last success and the last failure for the job's status.

A commit that fails, as on a full volume, is reported and never raised, so that training goes on.
"""

from collections.abc import Callable
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.storage.stamps import Contents, Share, Stamp
from ddpjob.storage.store import Store
from ddpjob.wire.protocol import Checkpoint


def silence_at(folder: Path) -> str:
    return f"the volume does not answer at {folder}, so nothing is committed until it does. Check its server and mount."


class Volume:
    """A refusal is reported and never raised: training goes on."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self.store = store
        self.warn = warn
        self.last: Checkpoint | None = None
        self.problem: str | None = None
        # The last commit with no name has failed.
        self.is_behind = False
        # By rank, the last share that was written. Its checkpoint may still lack other ranks' shares.
        self._shares: dict[int, Share] = {}
        self._refused: set[Share] = set()

    @property
    def written_shares(self) -> list[Share]:
        return list(self._shares.values())

    def write(self, stamp: Stamp, contents: Contents, name: str | None = None) -> None:
        try:
            if name is not None:
                self.store.commit_named(name, stamp, contents)
                return
            if (whole := self.store.commit(stamp, contents)) is not None:
                self.last = Checkpoint(whole[0], str(whole[1]))
            if (share := stamp.share) is not None:
                self._shares[share.rank] = share
            self._refused = {each for each in self._refused if share and each.set_id == share.set_id and each != share}
            if not self._refused:
                self.problem, self.is_behind = None, False
        except (OSError, Error) as error:
            advice = "Earlier checkpoints are intact. Free some space on the volume, or make it writable."
            cause = f"{error.strerror}. {advice}" if isinstance(error, OSError) else error
            problem = (
                f"the checkpoint {f'{name!r} ' if name else ''}of step {stamp.step} could not be written to "
                f"{self.store.folder}: {cause}"
            )
            is_news, self.problem = problem != self.problem, problem
            self.is_behind |= name is None
            self._refused |= {stamp.share} if stamp.share and name is None else set()
            if is_news:  # a planned stop tries the same commit again and again
                self.warn(problem)
