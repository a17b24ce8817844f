"""A reference takes the place of a frozen weight in a stored state dict.

It names the file that has the weight's values. Checkpoints share that file, so that the values are stored only once.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ddpjob.storage.manifest import FileRecord

_TAG = "ddpjob.frozen"


class Reference(NamedTuple):
    file: FileRecord
    # Its name in that file, which tied weights share.
    name: str
    checksum: str

    def as_stored(self) -> tuple[Any, ...]:
        return (_TAG, self.file.sha256, self.file.size, self.name, self.checksum)


def references_in(state: Mapping[str, Any]) -> dict[str, Reference]:
    return {
        key: Reference(FileRecord(value[2], value[1]), value[3], value[4])
        for key, value in state.items()
        if type(value) is tuple and len(value) == 5 and isinstance(value[0], str) and value[0] == _TAG
    }
