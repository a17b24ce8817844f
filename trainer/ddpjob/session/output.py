"""Creates a run's output folder, and sets up the logger that writes to the console and to `train.log`."""

import datetime
import logging
import os
import secrets
import tempfile
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.files import leave_file, why_no_output_folder
from ddpjob.session.group import Group
from ddpjob.session.runs import EarlierRuns
from ddpjob.uris import is_uri
from ddpjob.wire.settings import SEED_FILE, JobSettings

_OURS = "ddpjob"


def make_folder(chosen: str | os.PathLike[str] | None, earlier: EarlierRuns) -> tuple[Path, Path]:
    """The script's output folder, and the run's own. They differ where an earlier run has taken the first."""
    if is_uri(chosen):
        raise Error(
            "output_dir must be a folder, since a bucket needs an agent to mirror it. Leave it out, and give the URI "
            "to `ddpjob run --output-dir` or as checkpoint.uri."
        )
    new = f"ddpjob-runs/{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    shared = Path(new if chosen is None else chosen).expanduser().absolute()
    folder = earlier.folder_for(shared)
    if reason := why_no_output_folder(shared):
        raise Error(f"{reason}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"cannot write to the output folder {folder}: {error.strerror}. Choose another one.") from None
    return shared, folder


def leave_seed(settings: JobSettings, group: Group) -> None:
    """So that a script with no seed of its own starts the same in later attempts and jobs."""
    if settings.seed is not None and settings.output_dir is not None and group.local_rank == 0:
        leave_file(Path(settings.output_dir, SEED_FILE), f"{settings.seed}\n")


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # from opening the file
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """The console has the line too, and a full volume is reported by the checkpoints."""


def make_log(rank: int, output_dir: Path) -> logging.Logger:
    log = logging.getLogger("ddpjob")
    log.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    log.propagate = False
    formatter = logging.Formatter(f"%(asctime)s %(levelname)s rank {rank}: %(message)s", "%Y-%m-%d %H:%M:%S")
    for handler in [each for each in log.handlers if each.name == _OURS]:  # of the script's last run
        log.removeHandler(handler)
        handler.close()
    for handler in (logging.StreamHandler(), _LogFile(output_dir / "train.log", encoding="utf-8", delay=True)):
        handler.name = _OURS
        handler.setFormatter(formatter)
        log.addHandler(handler)
    return log
