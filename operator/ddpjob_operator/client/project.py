"""Finds the files of a user's project folder, checks their size, and packs them into the archive that a job runs."""

import gzip
import io
import os
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ddpjob_operator.client.ignoring import IGNORE_FILES, Rules
from ddpjob_operator.errors import Error

MAX_BYTES = 20 * 2**20
MAX_FILES = 10_000

_LARGEST_NAMED = 5


@dataclass
class Project:
    folder: Path
    # Sizes by relative path.
    files: dict[str, int] = field(default_factory=dict)
    # Symbolic links, with their targets relative to the link.
    links: dict[str, str] = field(default_factory=dict)
    # Each is a line for the user.
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, folder: str | os.PathLike[str]) -> "Project":
        project = cls(Path(folder).expanduser().resolve())
        if not project.folder.is_dir():
            raise Error(f"the code folder {folder} is not a folder. Check the path")
        if Path.home().resolve().is_relative_to(project.folder):
            raise Error(
                f"{project.folder} holds your home folder, and would be shipped whole. Use the project's folder"
            )
        try:
            project._walk(project.folder, Rules.above(project.folder))
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}. Add it to .gitignore") from None
        if project.size > MAX_BYTES:
            raise project._too_large(f"{project.size / 2**20:.1f} MiB, and up to {MAX_BYTES // 2**20} MiB")
        return project

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def name_of(self, path: str | os.PathLike[str], what: str) -> str:
        """What the file at `path`, which is relative to the current directory or the project, is called in a pod."""
        given = Path(path).expanduser()
        found = next((each for each in (given.absolute(), self.folder / given) if each.is_file()), None)
        if found is None:
            raise Error(f"the {what} {str(path)!r} is not a file in {self.folder}. Check its name and folder")
        found = found.parent.resolve() / found.name
        if not found.is_relative_to(self.folder):
            raise Error(f"the {what} {found} is outside {self.folder}, which is shipped. Give its folder as the code")
        if (name := found.relative_to(self.folder).as_posix()) not in self.files and name not in self.links:
            raise Error(f"the {what} {name} would not be shipped. Take it out of {' and '.join(IGNORE_FILES)}")
        return name

    def _walk(self, folder: Path, rules: Rules) -> None:
        rules = rules.inside(folder)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            name = path.relative_to(self.folder).as_posix()
            if rules.ignore(path, is_folder):
                continue
            if entry.is_symlink():
                self._add_link(path, name)
            elif is_folder and not any(os.path.lexists(path / mark) for mark in ("pyvenv.cfg", "conda-meta")):
                self._walk(path, rules)
            elif entry.is_file():
                self.files[name] = entry.stat().st_size
            if len(self.files) + len(self.links) > MAX_FILES:
                raise self._too_large(f"over {MAX_FILES} files, and up to {MAX_FILES}")

    def _add_link(self, path: Path, name: str) -> None:
        target = Path(os.path.realpath(path))
        if target.is_relative_to(self.folder):
            self.links[name] = os.path.relpath(target, path.parent)
        else:
            self.left_out.append(f"{name} is not shipped: it is a link to {target}, outside the project")

    def _too_large(self, amounts: str) -> Error:
        largest = sorted(self.files, key=lambda name: -self.files[name])[:_LARGEST_NAMED]
        named = ", ".join(f"{name} ({size_text(self.files[name])})" for name in largest)
        return Error(
            f"{self.folder} has {amounts} can be shipped. The largest files are {named}. "
            f"List what the job does not need in {' or '.join(IGNORE_FILES)}, and put data on a volume"
        )


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def pack(project: Project | None, more: Mapping[str, bytes]) -> bytes:
    """A .tar.gz without times or owners, so that the same files give the same bytes."""
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for name, content, mode in _contents(project, more):
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), mode
            archive.addfile(member, io.BytesIO(content))
        for name, target in project.links.items() if project else ():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return buffer.getvalue()


def _contents(project: Project | None, more: Mapping[str, bytes]) -> Iterator[tuple[str, bytes, int]]:
    for path, name in ((project.folder / name, name) for name in project.files) if project else ():
        try:
            yield name, path.read_bytes(), 0o755 if path.stat().st_mode & 0o100 else 0o644
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}. Add it to .gitignore") from None
    yield from ((name, content, 0o644) for name, content in more.items())
