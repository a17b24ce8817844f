"""Readies the folders that a job works in, and says what is wrong with them before any worker starts."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from ddpjob.agent.setup import requirements
from ddpjob.errors import Error
from ddpjob.files import why_no_output_folder
from ddpjob.wire.protocol import AgentConfig


def prepare(config: AgentConfig, scratch_dir: Path) -> None:
    if config.code_dir is not None:
        _enter_code(Path(config.code_dir), config.archive_sha256, scratch_dir / "workspace")
    for kind, name in (("script", config.entry == "script" and config.target), ("file", config.requirements)):
        if name and not Path(name).is_file():
            raise Error(
                f"the {kind} {name!r} is not a file in {Path.cwd()}. "
                "Check the name, and that it is in the image or in the ConfigMap under `code`."
            )
    if config.requirements is not None:  # which may bring the command
        requirements.make_environment(scratch_dir / "environment")
    elif config.entry == "command" and shutil.which(config.target) is None:
        raise Error(f"the command {config.target!r} was not found, or is not executable. Check the name and PATH.")


def make_output_folder(folder: Path) -> None:
    """Blocks for as long as the volume does."""
    if reason := why_no_output_folder(folder):
        raise Error(f"{reason}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(
            f"user {os.getuid()} cannot write to the output folder {folder}: {error.strerror}. "
            "Make the volume writable, for example with securityContext.fsGroup in podTemplate."
        ) from None


def _enter_code(code_dir: Path, archive_sha256: str | None, fallback: Path) -> None:
    """Copies, since a mount would hide the image's own files and make the working directory read-only."""
    files = sorted(file for file in code_dir.iterdir() if file.is_file())  # the folders are the kubelet's
    archive = b"".join(file.read_bytes() for file in files) if archive_sha256 else None
    if archive is not None and hashlib.sha256(archive).hexdigest() != archive_sha256:
        raise Error("the ConfigMaps under `code` are not the archive that the job was given. Submit the job again.")
    for folder in ([] if Path.cwd() == Path("/") else [Path.cwd()]) + [fallback]:
        try:
            folder.mkdir(exist_ok=True)
            if archive is not None:
                _unpack(archive, folder)
            for file in files if archive is None else ():
                (folder / file.name).unlink(missing_ok=True)
                shutil.copy(file, folder)
        except OSError as error:
            problem = error
            continue
        os.chdir(folder)
        return
    raise Error(f"the job's code cannot be copied to {fallback}: {problem.strerror}. Free some of the node's disk.")


def _unpack(archive: bytes, folder: Path) -> None:
    """By hand, since tarfile's filters, and its way with files that exist, differ between the Pythons that we allow."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            for member in (each for each in members if each.isfile() or each.issym()):
                if member.name.startswith("/") or ".." in Path(member.name).parts:
                    raise tarfile.TarError(f"{member.name} lies outside it")
                path = folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                if member.issym():
                    path.symlink_to(member.linkname)
                elif (content := members.extractfile(member)) is not None:
                    path.write_bytes(content.read())
                    path.chmod(member.mode & 0o777)
    except (tarfile.TarError, EOFError) as error:
        raise Error(f"the archive under `code` cannot be unpacked: {error}. Make it with `ddpjob submit`.") from None
