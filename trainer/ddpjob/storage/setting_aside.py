"""Takes a run back to an earlier checkpoint, for `--from-step`, by setting the later checkpoints aside.

Those stay in storage, but no run resumes from them and no commit deletes them. Each action here can be repeated, so a
fault in the middle does no harm.
"""

import contextlib
import os
import re
import uuid
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.storage.buckets.checkpoints import SET_ASIDE, Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.manifest import FROZEN_FOLDER, MANIFEST, Damaged, read_manifest, verify
from ddpjob.storage.syncing import sync

_FOLDER = re.compile(r"step-(\d+)-a\d+(-[0-9a-f]{8})?")
_OBJECT = re.compile(rf"(?:(.+)/)?checkpoints/{_FOLDER.pattern}/{re.escape(MANIFEST)}")
_LISTED = 30


def runs_on_volume(output_dir: Path) -> set[str]:
    """The folders that hold checkpoints, relative to `output_dir`."""
    runs = set()
    for parent, folders, _ in os.walk(output_dir):
        if "checkpoints" in folders and _steps_in(Path(parent, "checkpoints")):
            runs.add(Path(parent).relative_to(output_dir).as_posix())
        folders[:] = [folder for folder in folders if folder != "checkpoints"]
    return runs


def runs_in_bucket(output: Bucket) -> set[str]:
    return {found[1] or "." for found in map(_OBJECT.fullmatch, output.list()) if found}


def on_volume(checkpoints: Path, step: int) -> list[str]:
    """Returns the names of what was set aside. Raises Error, with nothing changed, or OSError."""
    found, damage = _steps_in(checkpoints), None
    for folder in (each for each in found if found[each] == step):
        try:
            if verify(folder).step != step:
                raise Damaged(f"{MANIFEST} is of another step")
            break
        except Damaged as error:
            damage = error
    else:
        raise _refusal(str(checkpoints), step, set(found.values()), damage)
    later = {folder: folder.name for folder in sorted(found, key=found.__getitem__) if found[folder] > step}
    for versions in checkpoints.glob("named/*/"):
        link = checkpoints / versions.name
        # In a copy of the output folder that followed links, the link is a folder too.
        if link.is_dir() and not link.is_symlink():
            with contextlib.suppress(Damaged):
                later |= {link: link.name} if read_manifest(link).step > step else {}
        later |= {folder: link.name for folder, own in _steps_in(versions).items() if own > step}
    for folder, name in later.items():
        label = folder.name if name == folder.name else f"{folder.name}-{name}"
        if (link := checkpoints / name).is_symlink() and link.readlink().name == folder.name:
            link.unlink()
        folder.rename(checkpoints / f"set-aside-{label}-{uuid.uuid4().hex[:8]}")
    sync(checkpoints)
    return list(dict.fromkeys(later.values()))


def in_bucket(output: Bucket, local: Path, step: int) -> list[str]:
    """As `on_volume`. Checking the checkpoint means fetching it, so it is left in `local`, the node's checkpoints/."""
    remote = Checkpoints(output)
    folders = [each for each in remote.all_folders() if SET_ASIDE not in each.files]
    whole = [each for each in folders if each.counts and each.name is None]
    # Under its own name the agent would see it, and take a later checkpoint for the job's newest.
    fetched, damage = local / f".tmp-{step}-{uuid.uuid4().hex}", None
    for chosen in (each for each in whole if each.step == step):
        try:
            remote.fetch(chosen, fetched, local / FROZEN_FOLDER)
            break
        except Damaged as error:
            damage = error
    else:
        raise _refusal(remote.bucket.uri, step, {each.step for each in whole}, damage)
    later = [each for each in reversed(folders) if each.step > step and MANIFEST in each.files]
    for folder in later:
        remote.bucket.put(f"{folder.path}/{SET_ASIDE}", f"a job has gone back to step {step}\n".encode())
    if not (target := local / f"step-{step}-a{chosen.attempt}").exists():
        fetched.rename(target)
    return list(dict.fromkeys(each.name or each.path for each in later))


def _steps_in(folder: Path) -> dict[Path, int]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return {entry: int(found[1]) for entry in folder.iterdir() if (found := _FOLDER.fullmatch(entry.name))}
    return {}


def _refusal(place: str, step: int, steps: set[int], damage: Damaged | None) -> Error:
    cause = f"its checkpoint in {place} is damaged ({damage})" if damage else f"{place} has no checkpoint of it"
    others = sorted(sorted(steps - {step}, key=lambda each: abs(each - step))[:_LISTED])
    fix = (
        f"Choose one of the steps {', '.join(map(str, others))}"
        if others
        else "There is no other step either: check the output folder, or leave out --from-step"
    )
    return Error(f"cannot go back to step {step}: {cause}. {fix}. No checkpoint was changed.")
