"""Reserves what a local run must not share with another: its output folder, by a lock, and its ports for metrics."""

import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import socket
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO

from ddpjob.files import why_no_output_folder
from ddpjob.uris import is_uri, why_no_uri
from ddpjob_operator.errors import Error

# In the folder of a run that was deleted on the page. The next run there removes it.
UNLISTED_FILE = ".unlisted"
_TRIES = 5


@dataclass(frozen=True)
class Output:
    """With a `uri`, `folder` holds a folder for each node, which its agent mirrors there as a pod's does."""

    folder: Path
    uri: str | None = None

    @classmethod
    def at(cls, place: str | os.PathLike[str]) -> "Output":
        if not is_uri(place):
            return cls(Path(place).expanduser().resolve())
        if reason := why_no_uri(uri := os.fspath(place)):
            raise Error(reason)
        # The same for every run, since scripts store the paths of their files.
        cache, uri = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"), uri.rstrip("/")
        return cls((cache / "ddpjob" / hashlib.sha256(uri.encode()).hexdigest()[:16]).resolve(), uri)

    @property
    def name(self) -> str:
        return self.uri or str(self.folder)

    def folder_of_node(self, index: int) -> Path:
        return self.folder if self.uri is None else self.folder / f"node-{index}"

    def folder_for_new_node(self, index: int) -> Path:
        if self.uri is not None:  # the bucket has the original
            shutil.rmtree(self.folder_of_node(index), ignore_errors=True)
        return self.folder_of_node(index)

    def remove_node_folders(self) -> None:
        for folder in self.folder.glob("node-*") if self.uri else ():
            shutil.rmtree(folder, ignore_errors=True)


def new_output(runs_dir: Path, name: str) -> Path:
    return runs_dir / f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def claim_output(output: Output) -> IO[bytes]:
    """Keeps other runs on this machine out of it for as long as the returned file is open."""
    folder = output.folder
    if reason := why_no_output_folder(folder):
        raise Error(reason)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / UNLISTED_FILE).unlink(missing_ok=True)
        lock = (folder / ".lock").open("wb")
    except OSError as error:
        raise Error(f"cannot write to the output folder {folder}: {error.strerror}. Choose another one") from None
    for _ in range(_TRIES):  # `is_claimed` holds the lock for a moment too
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
            continue
        except OSError:  # a file system without locks
            pass
        return lock
    lock.close()
    raise Error(f"another `ddpjob run` is using {output.name}. Wait for it, or choose another folder")


def is_claimed(folder: Path) -> bool:
    """By any run, also one in a container or of another user."""
    try:
        with (folder / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EWOULDBLOCK
    return False


def metrics_ports(host: str, first: int, count: int, required: bool) -> list[int]:
    """One for each node, from `first` on. Unless that one is `required`, any free port replaces one that is taken."""
    ports = []
    for port in range(first, first + count) if first else [0] * count:
        if (free := _bindable(host, port)) is None and (spare := _bindable(host, 0)) is None:
            raise Error(f"{host!r} is not an address of this machine. Choose another --metrics-host")
        if free is None and required:
            raise Error(f"port {port} is not free for metrics. Choose another --metrics-port")
        ports.append(free or spare or 0)
    return ports


def _bindable(host: str, port: int) -> int | None:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError, TypeError):
        return None
