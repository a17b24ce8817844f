"""Copies an output folder to this machine, so that `load_weights` opens the copy and `ddpjob run` resumes it."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from rich import progress
from rich.console import Console

import ddpjob.errors
from ddpjob.storage.manifest import (
    FROZEN_FOLDER,
    FROZEN_LIST,
    MANIFEST,
    Damaged,
    FileRecord,
    check_file,
    read_frozen_list,
)
from ddpjob.uris import is_uri
from ddpjob_operator.client.checkpoints import StoredCheckpoint, checkpoints_in
from ddpjob_operator.client.outputs import File, Output, Unreadable, output_at
from ddpjob_operator.client.selection import Selection, select
from ddpjob_operator.client.target import Outside, Target
from ddpjob_operator.errors import Error

# A running job may remove a checkpoint while it is read, and then has a newer one.
_TRIES = 5
_BAD_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ELOOP)


class DownloadOptions(TypedDict, total=False):
    """The keyword arguments of `download`. All are optional."""

    only: str | Sequence[str]
    """Copy only these files, folders or patterns such as `"*.pt"`. They are relative to the job's output folder."""
    step: int | None
    """Copy the checkpoint of this step in place of the newest."""
    all_checkpoints: bool
    """Copy the earlier checkpoints too."""
    quiet: bool
    """Show no progress bar."""


def download(
    opener: Callable[[], Output],
    path: str | os.PathLike[str],
    *,
    only: str | Sequence[str] = (),
    step: int | None = None,
    all_checkpoints: bool = False,
    quiet: bool = False,
) -> Path:
    if is_uri(path):
        raise Error("a download goes to a folder on this machine, and not to a URI. Name a folder")
    folder, patterns = Path(path).expanduser(), [only] if isinstance(only, str) else only
    with _bar(quiet) as bar, opener() as output:
        if not is_uri(output.place) and os.path.realpath(output.place) == os.path.realpath(folder):
            raise Error(f"{folder} is the output folder itself. Name another folder to copy it to")
        try:
            _Download(output, Target(folder), bar).run(patterns, step, all_checkpoints)
        except OSError as error:
            raise Error(f"cannot write to {folder}: {error.strerror}. Mend that, or name another folder") from None
    return folder


def _bar(quiet: bool) -> progress.Progress:
    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    is_shown = not quiet and (console.is_terminal or console.is_jupyter)
    bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=console, disable=not is_shown)
    bar.add_task("", total=None)
    return bar


class _Download:
    def __init__(self, output: Output, target: Target, bar: progress.Progress) -> None:
        self._output, self._target = output, target
        self._bar, self._task = bar, bar.task_ids[0]
        self._listed: dict[str, File] = {}
        self._total = 0
        self._missed: list[str] = []

    def run(self, only: Sequence[str], step: int | None, takes_all: bool) -> None:
        for _ in range(_TRIES):
            self._listed, self._missed = self._output.files(), []
            if not self._listed:
                raise Error(f"there is nothing in {self._output.place}. Check the name, or wait for the job to start")
            selection = select(self._listed, checkpoints_in(self._output, self._listed), only, step, takes_all)
            self._refuse_to_mix(selection)
            self._total = sum(file.size for file in selection.files.values())
            self._total += sum(group[0].size for group in selection.checkpoints)
            self._bar.reset(self._task, total=self._total)
            # Checkpoints first, so that metrics.jsonl has all the lines up to their steps.
            if all(self._first_whole(group) for group in selection.checkpoints):
                break
        else:
            raise Error("the job removes its checkpoints faster than they arrive. Suspend it, or wait for its end")
        for name, file in sorted(selection.files.items(), key=lambda item: item[1].link is not None):
            with self._leaving_out(name), contextlib.suppress(FileNotFoundError):
                self._file(name, file)
        self._bar.update(self._task, completed=self._total)
        if self._missed:
            raise Error("\n".join([*self._missed[:10], f"all else is in {self._target.folder}"]))

    def _refuse_to_mix(self, selection: Selection) -> None:
        """Or else `load_weights` and a resume would take another checkpoint than the one that was downloaded."""
        taken = [each for group in selection.checkpoints for each in group if each.state == "complete"]
        for run in {each.run for each in taken if not each.name} if self._target.folder.is_dir() else ():
            newest = max((each for each in taken if each.run == run and not each.name), key=lambda each: each.step)
            with output_at(self._target.folder) as own:
                here = checkpoints_in(own, own.files(f"{run}checkpoints"))
            theirs = {each.path: each.manifest for each in taken}
            for each in (each for each in here if each.run == run and each.state == "complete" and not each.name):
                if theirs.get(each.path, each.manifest) != each.manifest or (
                    each.path not in theirs and each.step >= newest.step
                ):
                    raise Error(
                        f"{self._target.folder} holds {each.path}, which would be taken in place of step "
                        f"{newest.step} of {self._output.place}. Name another folder"
                    )

    def _first_whole(self, group: list[StoredCheckpoint]) -> bool:
        """False if the job has removed it meanwhile."""
        for checkpoint in group:
            try:
                with self._leaving_out(checkpoint.usual_path):
                    self._checkpoint(checkpoint)
                return True
            except (Damaged, FileNotFoundError) as damage:
                if f"{checkpoint.path}/{MANIFEST}" not in self._output.files(checkpoint.path) and checkpoint.manifest:
                    return False
                cause = damage if isinstance(damage, Damaged) else "one of its files is missing"
                problem = f"the checkpoint {checkpoint.usual_path!r} is damaged: {cause}"
                if checkpoint is group[-1]:
                    self._missed.append(problem)
                else:
                    _warn(f"{problem}. Trying the one before")
        return True

    def _checkpoint(self, checkpoint: StoredCheckpoint) -> None:
        if (manifest := checkpoint.manifest) is None or checkpoint.state == "damaged":
            raise Damaged(f"it does not match its {MANIFEST}")
        parent, _, own = checkpoint.path.rpartition("/")
        # A bucket marks it with an object, and here its name must keep it from being resumed.
        mark = "set-aside-" * (checkpoint.state == "set aside" and not own.startswith("set-aside-"))
        name, text = f"{parent}/{mark}{own}", self._output.read(f"{checkpoint.path}/{MANIFEST}")
        if FROZEN_LIST in manifest.files:
            for record in read_frozen_list(self._output.read(f"{checkpoint.path}/{FROZEN_LIST}")):
                self._frozen(f"{checkpoint.run}checkpoints/{FROZEN_FOLDER}/{record.frozen_name}", record)
        if self._target.path(name).exists():
            for file, record in manifest.files.items():
                self._checked(f"{checkpoint.path}/{file}", self._target, f"{name}/{file}", record)
            self._target.write(f"{name}/{MANIFEST}", [text])
        else:
            with self._target.new_folder(name) as folder:
                for file, record in manifest.files.items():
                    self._checked(f"{checkpoint.path}/{file}", folder, file, record)
                folder.write(MANIFEST, [text])
        if checkpoint.name is not None:
            self._target.link(checkpoint.usual_path, name)

    def _frozen(self, name: str, record: FileRecord) -> None:
        self._total += record.size
        self._bar.update(self._task, total=self._total)
        self._checked(name, self._target, name, record)
        if (note := f"{name.removesuffix('.safetensors')}.edited") in self._listed:
            self._target.write(note, [])

    def _checked(self, source: str, folder: Target, name: str, record: FileRecord) -> None:
        with contextlib.suppress(Damaged, ddpjob.errors.Error):  # our own copy is of no use, so it is replaced
            if (path := folder.path(name)).exists():
                check_file(path, record, name)
                self._bar.advance(self._task, record.size)
                return
        folder.write(name, self._counted(source), record)

    def _file(self, name: str, file: File) -> None:
        if file.link is not None:
            self._target.link(name, file.link)
            return
        path, changed = self._target.path(name), self._output.changed(name)
        if path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns) == (file.size, changed):
            self._bar.advance(self._task, file.size)
            return
        # A script may find its newest checkpoint by that time.
        os.utime(self._target.write(name, self._counted(name)), ns=(changed, changed))

    def _counted(self, name: str) -> Iterator[bytes]:
        for chunk in self._output.chunks(name):
            yield chunk
            self._bar.advance(self._task, len(chunk))

    @contextlib.contextmanager
    def _leaving_out(self, name: str) -> Iterator[None]:
        """One bad file does not cost the others."""
        try:
            yield
        except Outside:
            _warn(f"{name!r} is left out, since it leads out of the folder")
        except Unreadable as error:
            self._missed.append(str(error))
        except OSError as error:
            if error.errno not in _BAD_NAME or not self._target.folder.is_dir():
                raise
            self._missed.append(f"cannot write {name!r}: {error.strerror}")


def _warn(text: str) -> None:
    print(f"ddpjob: warning: {text if text.isprintable() else ascii(text)}", file=sys.stderr, flush=True)
