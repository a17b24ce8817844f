"""Readies the folders that a job works in, and says what is wrong with them before any worker starts."""

import os
import shutil
import tempfile
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.protocol import AgentConfig


def prepare(config: AgentConfig, scratch_dir: Path) -> None:
    if config.code_dir is not None:
        _enter_code(Path(config.code_dir), scratch_dir / "workspace")
    if config.entry == "script" and not Path(config.target).is_file():
        raise Error(
            f"the script {config.target!r} is not a file in {Path.cwd()}. "
            "Check the name, and that it is in the image or in the ConfigMap under `code`."
        )
    if config.entry == "command" and shutil.which(config.target) is None:
        raise Error(f"the command {config.target!r} was not found, or is not executable. Check the name and PATH.")
    try:
        Path(config.output_dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.output_dir).close()
    except OSError as error:
        raise Error(
            f"user {os.getuid()} cannot write to the output folder {config.output_dir}: {error.strerror}. "
            "Make the volume writable, for example with securityContext.fsGroup in podTemplate."
        ) from None


def _enter_code(code_dir: Path, fallback: Path) -> None:
    """Copies, since a mount would hide the image's own files and make the working directory read-only."""
    files = [file for file in code_dir.iterdir() if file.is_file()]  # the folders are the kubelet's
    for folder in ([] if Path.cwd() == Path("/") else [Path.cwd()]) + [fallback]:
        try:
            folder.mkdir(exist_ok=True)
            for file in files:
                (folder / file.name).unlink(missing_ok=True)
                shutil.copy(file, folder)
        except OSError as error:
            problem = error
            continue
        os.chdir(folder)
        return
    raise Error(f"the job's code cannot be copied to {fallback}: {problem.strerror}. Free some of the node's disk.")
