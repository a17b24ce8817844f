"""Finds the checkpoints among an output folder's files, in the layout of a volume and in that of a bucket."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

import ddpjob.errors
from ddpjob.storage.manifest import MANIFEST, Damaged, Manifest, parse_manifest
from ddpjob_operator.client.outputs import File, Output
from ddpjob_operator.errors import Error

State = Literal["complete", "unfinished", "damaged", "set aside"]

_LOOKS = 5
_FILE = re.compile(
    r"(?P<path>(?P<run>(?:[^/]+/)*?)checkpoints/(?:named/(?P<name>[^/]+)/)?"
    r"(?P<mark>damaged-|set-aside-)?step-(?P<step>\d{1,18})-a(?P<attempt>\d{1,18})"
    r"(?(mark)[^/]*|(?:-[0-9a-f]+)*))/(?P<file>[^/]+)"
)


@dataclass(frozen=True)
class StoredCheckpoint:
    step: int
    attempt: int
    # Of a named checkpoint.
    name: str | None
    # Its folder, from the top of the output folder.
    path: str
    # In bytes, without frozen weights, which checkpoints share.
    size: int
    # When the state was copied.
    time: datetime | None
    # `complete` goes by the files' sizes. A download checks their bytes.
    state: State
    # The folder that holds its `checkpoints/`, with a slash. Only a script of several runs has others than "".
    run: str = field(repr=False)
    manifest: Manifest | None = field(repr=False)

    @property
    def usual_path(self) -> str:
        """What users call it."""
        return self.path if self.name is None else f"{self.run}checkpoints/{self.name}"


def checkpoints_in(output: Output, files: Mapping[str, File] | None = None) -> list[StoredCheckpoint]:
    """Each run's newest first, and then its named ones, of which only the current version counts."""
    found = _all_in(output, output.files() if files is None else files)
    for _ in range(_LOOKS):
        # One that a running job was just removing looks unfinished, and may have a successor that we have not seen.
        runs = {each.run for each in found if each.state == "unfinished"}
        again = [each for run in runs for each in _all_in(output, output.files(f"{run}checkpoints"))]
        before, found = found, [each for each in found if each.run not in runs] + again
        if {each.path for each in before} == {each.path for each in found}:
            break
    versions = sorted(found, key=lambda each: (each.state == "complete", each.manifest.time if each.manifest else 0))
    current = {each.usual_path: each for each in versions}.values()
    return sorted(current, key=lambda each: (each.run, each.name or "", -each.step, -each.attempt))


def _all_in(output: Output, files: Mapping[str, File]) -> list[StoredCheckpoint]:
    folders: dict[str, tuple[re.Match[str], dict[str, int]]] = {}
    for name, file in files.items():
        if match := _FILE.fullmatch(name):
            folders.setdefault(match["path"], (match, {}))[1][match["file"]] = file.size
    return [_examine(output, match, sizes) for match, sizes in folders.values()]


def _examine(output: Output, match: re.Match[str], sizes: dict[str, int]) -> StoredCheckpoint:
    path, step, manifest, time = match["path"], int(match["step"]), None, None
    state: State = "unfinished"
    try:
        if MANIFEST in sizes:
            manifest = parse_manifest(output.read(f"{path}/{MANIFEST}"), path)
            time = datetime.fromtimestamp(manifest.time, timezone.utc)
            has_all = all(sizes.get(name) == record.size for name, record in manifest.files.items())
            state = "complete" if has_all and manifest.step == step else "damaged"
    except FileNotFoundError:  # the job is removing it
        pass
    except (Damaged, ValueError, OverflowError):
        state = "damaged"
    except ddpjob.errors.Error as error:
        raise Error(str(error)) from None
    if match["mark"] == "damaged-" or "damaged" in sizes:
        state = "damaged"
    elif match["mark"] or "set-aside" in sizes:
        state = "set aside"
    size, attempt = sum(sizes.values()), int(match["attempt"])
    return StoredCheckpoint(step, attempt, match["name"], path, size, time, state, match["run"], manifest)
