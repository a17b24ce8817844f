"""Which files and checkpoints of an output folder a download takes."""

import fnmatch
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ddpjob_operator.client.checkpoints import StoredCheckpoint
from ddpjob_operator.client.outputs import File
from ddpjob_operator.errors import Error

# Checkpoints come whole or not at all, and the rest is of use only to the job's own processes.
_NO_PLAIN_FILE = re.compile(
    r"(^|/)checkpoints/(named|_frozen|(damaged-|set-aside-)?step-\d+-a\d+[^/]*|\.tmp-\d+-\w+)/"
    r"|(^|/)\.(probe|part)-[0-9a-f]{8}(/|$)|^\.(lock$|unlisted$|job\.json$|\.?sent-up-to)"
)


@dataclass(frozen=True)
class Selection:
    files: dict[str, File]
    # The first of each list that turns out to be whole.
    checkpoints: list[list[StoredCheckpoint]]


def select(
    files: Mapping[str, File], stored: list[StoredCheckpoint], only: Sequence[str], step: int | None, takes_all: bool
) -> Selection:
    """Raises Error for a wish that nothing meets."""
    named = {each.usual_path for each in stored if each.name}
    plain = {
        name: file
        for name, file in files.items()
        if not _NO_PLAIN_FILE.search(name) and named.isdisjoint(_and_its_folders(name))
    }
    patterns = [posixpath.normpath(pattern) for pattern in only]
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in (*plain, *(each.usual_path for each in stored))):
            top = sorted({name.partition("/")[0] for name in (*plain, *(each.path for each in stored))})
            raise Error(f"no file and no whole checkpoint matches {pattern!r}. The output has: {', '.join(top[:20])}")
    if patterns:
        patterns += [file.link for name, file in plain.items() if file.link and _matches(name, patterns)]
        plain = {name: file for name, file in plain.items() if _matches(name, patterns)}

    asked_for = [each for each in stored if each.usual_path in patterns or (each.step == step and not each.name)]
    wanted = [each for each in stored if not patterns or each in asked_for or _matches(each.usual_path, patterns)]
    if step is not None and not any(each.step == step for each in asked_for):
        steps = sorted({each.step for each in stored if not each.name and each.state in ("complete", "set aside")})
        raise Error(f"there is no checkpoint of step {step}. The steps are: {', '.join(map(str, steps)) or 'none'}")
    groups: dict[tuple[str, str], list[StoredCheckpoint]] = {}
    for each in wanted:
        counts = each.state in ("complete", "damaged") and "/damaged-" not in each.path
        if each in asked_for:
            groups.setdefault((each.run, each.name or f"step-{each.step}"), []).append(each)
        elif counts and (each.name or (takes_all and each.state == "complete")):
            groups[each.run, each.path] = [each]
        elif counts and not takes_all and not any(other.run == each.run and not other.name for other in asked_for):
            groups.setdefault((each.run, ""), []).append(each)
    return Selection(plain, [sorted(group, key=lambda each: each.state == "set aside") for group in groups.values()])


def _and_its_folders(name: str) -> list[str]:
    return [name, *map(str, PurePosixPath(name).parents)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    places = _and_its_folders(name)
    return any(place == pattern or fnmatch.fnmatchcase(place, pattern) for pattern in patterns for place in places)
