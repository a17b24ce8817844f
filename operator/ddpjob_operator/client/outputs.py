"""Lists and reads the files of a job's output folder, wherever that is.

    with client.output(name) as output:  # or output_at(folder_or_uri)
        for name in output.files("logs"):
            print(output.read(name))

On a cluster, opening one starts a pod and takes seconds, so keep it for all that you read. It is for one thread.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from typing_extensions import Self

import ddpjob.errors
from ddpjob.uris import is_uri
from ddpjob_operator.client.reader_script import File, InBucket, OnDisk
from ddpjob_operator.errors import Error

__all__ = ["File", "Output", "Source", "Unreadable", "output_at"]


class Unreadable(Error):
    """The reader's user may not read one file. The others may be fine."""


class Source(Protocol):
    """`Output`'s methods, but they raise OSError."""

    def files(self, folder: str) -> dict[str, File]: ...

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]: ...

    def changed(self, name: str) -> int: ...


class Output:
    """Names begin at the top of the output folder. A file that is not there raises FileNotFoundError, and every
    other failure an Error."""

    def __init__(self, place: str, source: Source, close: Callable[[], object] = lambda: None) -> None:
        # For messages.
        self.place = place
        self.close = close
        self._source = source

    def files(self, folder: str = "") -> dict[str, File]:
        """All below `folder`, which need not exist. A job chose these names, so check one before you write to it."""
        with self._explaining(folder):
            return dict(sorted(self._source.files(folder.strip("/")).items()))

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        """From the byte `start` on. Read one file at a time. You may stop in the middle."""
        with self._explaining(name):
            yield from self._source.chunks(name, start)

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def changed(self, name: str) -> int:
        """When the job last wrote the file, in nanoseconds since 1970."""
        with self._explaining(name):
            return self._source.changed(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            what = f"{name} in {self.place}" if name else self.place
            if isinstance(error, PermissionError) and not is_uri(self.place):
                raise Unreadable(f"cannot read {what}: {os.strerror(errno.EACCES)}. Check who owns it") from None
            raise Error(f"cannot read {what}: {error.strerror or error}") from None


def output_at(place: str | os.PathLike[str]) -> Output:
    """A folder on this machine, or a URI, whose keys and endpoint come from the environment. Needs no cluster."""
    if is_uri(place):
        try:
            return Output(os.fspath(place).rstrip("/"), InBucket(os.fspath(place)))
        except ddpjob.errors.Error as error:
            raise Error(str(error).removesuffix(".")) from None
    if not (folder := Path(place).expanduser().absolute()).is_dir():
        raise Error(f"{place} is not a folder. Name a job, an output folder or a bucket's URI")
    return Output(str(folder), OnDisk(str(folder)))
