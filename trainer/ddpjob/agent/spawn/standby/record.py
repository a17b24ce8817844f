"""Records what a standby's imports have read and done, so that a forked worker behaves as if it had run them itself.

If a file or variable that they read has changed, the standby is stale. Their effects, such as printed text and new
environment variables, are replayed in each worker.
"""

import os
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddpjob.agent.spawn.standby.leading import Statement

Stamp = tuple[int, int] | None


def stamp_of(path: str) -> Stamp:
    try:
        found = Path(path).stat()
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


@dataclass
class Record:
    statements: list[Statement] = field(default_factory=list)
    # None stands for a variable that is not set.
    variables_read: dict[str, str | None] = field(default_factory=dict)
    set_by_imports: dict[str, str | None] = field(default_factory=dict)
    set_by_script: set[str] = field(default_factory=set)
    files_read: dict[str, Stamp] = field(default_factory=dict)
    # By file descriptor.
    printed: dict[int, bytes] = field(default_factory=lambda: {1: b"", 2: b""})
    # Of 32 bits each, from `random`.
    draws: int = 0
    # Made with no seed, so each worker must get its own.
    unseeded: list[random.Random] = field(default_factory=list)
    # Each `TemporaryDirectory` that a worker makes anew, with its suffix.
    folders: list[tuple[Any, str]] = field(default_factory=list)
    # What each `from module import name` has given.
    given: dict[tuple[str, str], object] = field(default_factory=dict)

    def why_stale(self, statements: list[Statement], environment: Mapping[str, str]) -> str | None:
        """For a worker whose program now begins with `statements`."""
        if [each.text for each in statements[: len(self.statements)]] != [each.text for each in self.statements]:
            return "the script's leading imports have changed"
        for name, value in self.variables_read.items():
            if environment.get(name) != value:
                return f"its imports have read {name}, which has changed"
        changed = (path for path, stamp in self.files_read.items() if stamp_of(path) != stamp)
        return next((f"{path} has changed" for path in changed), None)

    def replaced_name(self) -> str | None:
        """The script runs its imports again, and would then get the replacement, which a cold start does not."""
        for (module, name), value in self.given.items():
            if vars(sys.modules[module]).get(name, value) is not value:
                return f"{module}.{name}"
        return None

    def replay(self) -> None:
        """In a worker, once it is seeded."""
        for name, value in self.set_by_imports.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        for folder, suffix in self.folders:
            folder.__init__(suffix)
        for generator in self.unseeded:
            generator.seed()
        for _ in range(self.draws):
            random.getrandbits(32)
        for descriptor, data in self.printed.items():
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
