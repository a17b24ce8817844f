"""Decides which files of a project are not shipped to the cluster.

These are the files that git or .ddpjobignore would ignore, and a few that never go, such as .env with its secrets.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

IGNORE_FILES = (".gitignore", ".ddpjobignore")

# No ignore file can bring these back.
_NEVER = GitIgnoreSpec.from_lines([".git", ".env", ".env.*", ".envrc", "__pycache__/", "ddpjob-runs/"])


class _Rule(NamedTuple):
    folder: Path
    pattern: re.Pattern[str]
    ignores: bool


@dataclass(frozen=True)
class Rules:
    """The last one that matches decides."""

    rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, folder: Path) -> "Rules":
        """A project may be a part of a repository."""
        root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
        if root is None:
            return cls()
        users_own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
        rules = cls((*_read(users_own, root), *_read(root / ".git/info/exclude", root)))
        for parent in reversed(folder.parents):
            rules = rules.inside(parent) if parent.is_relative_to(root) else rules
        return rules

    def inside(self, folder: Path) -> "Rules":
        return Rules(self.rules + tuple(rule for name in IGNORE_FILES for rule in _read(folder / name, folder)))

    def ignore(self, path: Path, is_folder: bool) -> bool:
        """For an entry whose folder is not ignored."""
        if _NEVER.match_file(path.name + "/" * is_folder):
            return True
        names = {
            folder: path.relative_to(folder).as_posix() + "/" * is_folder
            for folder in {rule.folder for rule in self.rules}
        }
        return next((rule.ignores for rule in reversed(self.rules) if rule.pattern.search(names[rule.folder])), False)


def _read(file: Path, folder: Path) -> Iterator[_Rule]:
    data = file.read_bytes() if file.is_file() else b""
    # What PowerShell's `echo secret >> .gitignore` writes. To misread it would ship the secret.
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    for line in text.replace("\0", "").splitlines():
        with contextlib.suppress(ValueError, re.error):  # git passes over a broken pattern too
            for parsed in GitIgnoreSpec.from_lines([line]).patterns:
                if parsed.include is not None and parsed.regex is not None:
                    # pathspec's pattern matches all below a folder too, so `!data/` would bring back `data/key.pem`.
                    below = ".+" if line.rstrip().endswith("/**") else ".+/" if line.rstrip().endswith("/**/") else ""
                    yield _Rule(folder, re.compile(f"{parsed.regex.pattern}{below}$"), parsed.include)
