"""Keeps the final state of each `train()` or `fit()`, in a script that trains several times.

The newest checkpoint belongs to only one such call. So when the next call begins, that state is copied to the named
checkpoint `call-<n>`. A restarted script then loads it in place of repeating that training.
"""

import logging

from ddpjob.errors import Error
from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.session.resume import files_of
from ddpjob.session.shards.stored import open_checkpoint
from ddpjob.session.stored import Stored
from ddpjob.storage.manifest import Damaged, verify
from ddpjob.storage.store import Sharded


def _name(index: int) -> str:
    return f"call-{index + 1}"


class CallStates:
    def __init__(self, group: Group, keeper: Keeper, log: logging.Logger) -> None:
        self._group = group
        self._keeper = keeper
        self._log = log

    def keep(self, index: int) -> None:
        """Before the call after `index` saves anything. Collective."""
        self._group.decide(0, lambda: self._copy_newest(index))

    def kept(self, index: int) -> Stored | None:
        """Collective."""
        store, files = self._keeper.volume.store, {}
        folder = store.folder / _name(index)

        if (sharded := self._group.decide(0, lambda: store.sharded_named(_name(index)))) is not None:
            return self._open_sharded(sharded, index)

        def open_folder() -> bool:
            try:
                if not store.named(_name(index)).exists():  # that call has saved nothing
                    return False
                files.update(files_of(folder, verify(folder)))
            except Damaged as damage:
                self._log.warning("the checkpoint %s cannot be used: %s", folder, damage)
            return bool(files)

        if not self._group.decide(0, open_folder):
            return None
        stored = Stored(self._group, 0, files, f"the checkpoint {folder}")
        return stored if stored.cursor.loop == index else None

    def _open_sharded(self, sharded: Sharded, index: int) -> Stored | None:
        try:
            stored = open_checkpoint(self._group, self._keeper.volume.store, sharded)
        except Damaged as damage:
            self._log.warning("the checkpoint %s cannot be used: %s", sharded.place, damage)
            return None
        return stored if stored.cursor.loop == index else None

    def _copy_newest(self, index: int) -> None:
        self._keeper.wait_for_commits()
        try:
            self._keeper.volume.store.keep_newest(_name(index))
        except (OSError, Error) as error:
            self._log.warning("%s could not be written, so a restart repeats that call: %s", _name(index), error)
