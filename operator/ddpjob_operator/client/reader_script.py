"""Reads an output folder where it can be reached: on this machine, or in a reader pod.

A pod gets this file's text, since its image may be older than the client. So it imports nothing of the client.
In a pod, each request is a line of JSON on standard input. The answer is a series of frames on standard output, each
a line with its kind and its size, and then that many bytes.
"""

import contextlib
import errno
import json
import os
import select
import socket
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

DATA, END, FAILURE = "data", "end", "failure"

_CHUNK_BYTES = 2**20
_LOOKS = 5
_SOCKET = "\0ddpjob-reader"
# How long the pod waits for its client to connect, and then for each request.
_CONNECT_SECONDS, _IDLE_SECONDS = 60, 600
# The attribute in which the agent's mirror keeps a file's time of change.
_CHANGED = "ddpjobmtime"


class File(NamedTuple):
    size: int
    # Changes whenever the file does.
    version: str
    # Of a link: where it leads in the end, from the top of the output folder. That may be outside, with `..`.
    link: str | None = None


class OnDisk:
    def __init__(self, folder: str) -> None:
        self._root = Path(os.path.realpath(folder))

    def files(self, folder: str) -> dict[str, File]:
        return dict(self._below(self._inside(folder)))

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        if not stat.S_ISREG((path := self._inside(name)).stat().st_mode):
            raise FileNotFoundError(errno.ENOENT, "it is not a file")
        with path.open("rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - file.seek(start))  # a log may grow for ever
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                left -= len(chunk)
                yield chunk

    def changed(self, name: str) -> int:
        return self._inside(name).stat().st_mtime_ns

    def _below(self, folder: Path) -> Iterator[tuple[str, File]]:
        seen: set[Path] = set()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            # A running job removes a checkpoint while we look, and its successor was not there at our first look.
            for _ in range(_LOOKS):
                if not (new := set(folder.iterdir()) - seen):
                    return
                seen |= new
                for path in new:
                    with contextlib.suppress(FileNotFoundError):
                        yield from self._at(path)

    def _at(self, path: Path) -> Iterator[tuple[str, File]]:
        status, name = path.lstat(), str(path.relative_to(self._root))
        if stat.S_ISDIR(status.st_mode) and path.name != "lost+found":
            yield from self._below(path)
        elif stat.S_ISLNK(status.st_mode):
            yield name, File(0, "", os.path.relpath(os.path.realpath(path), self._root))
        elif stat.S_ISREG(status.st_mode):
            yield name, File(status.st_size, f"{status.st_mtime_ns}-{status.st_size}")

    def _inside(self, name: str) -> Path:
        if not (path := Path(os.path.realpath(self._root / name))).is_relative_to(self._root):
            raise FileNotFoundError(errno.ENOENT, "it is outside the output folder")
        return path


class InBucket:
    def __init__(self, uri: str) -> None:
        from ddpjob.storage.buckets.client import Bucket

        self._bucket = Bucket(uri)

    def files(self, folder: str) -> dict[str, File]:
        listed, prefix = (self._bucket.at(folder) if folder else self._bucket).list(), f"{folder}/" * bool(folder)
        # Some tools store an empty object for each folder.
        folders = {"", *(str(parent) for name in listed for parent in Path(name).parents)}
        return {
            prefix + name: File(entry.size, entry.version)
            for name, entry in listed.items()
            if entry.size or name not in folders
        }

    def chunks(self, name: str, start: int = 0) -> Iterator[bytes]:
        for part in self._bucket.open(name, self._entry(name).size)[1]:
            if rest := bytes(part[start:]):
                yield rest
            start = max(0, start - len(part))

    def changed(self, name: str) -> int:
        entry = self._entry(name)
        changed = self._bucket.open(name, entry.size)[0].get(_CHANGED, "")
        return int(changed[:19]) if changed.isdecimal() else int(entry.time * 1e9)

    def _entry(self, name: str) -> Any:
        if (entry := self._bucket.find(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object")
        return entry


def serve(place: str, requests: IO[bytes], answers: IO[bytes]) -> None:
    def send(kind: str, content: bytes = b"") -> None:
        answers.write(f"{kind} {len(content)}\n".encode())
        answers.write(content)
        answers.flush()

    source: OnDisk | InBucket | None = None
    while select.select([requests], [], [], _IDLE_SECONDS)[0] and (line := requests.readline()):
        method, *arguments = json.loads(line)
        try:
            source = source or (OnDisk(place) if place.startswith("/") else InBucket(place))
            answer = getattr(source, method)(*arguments)
            for chunk in answer if method == "chunks" else [json.dumps(answer).encode()]:
                send(DATA, chunk)
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error)
            send(FAILURE, json.dumps([getattr(error, "errno", None) or errno.EIO, cause]).encode())
        else:
            send(END)


def _main() -> None:
    """The pod's own process lasts as long as the one that serves. So the pod ends even if its client is killed."""
    with socket.socket(socket.AF_UNIX) as own, contextlib.suppress(TimeoutError, BrokenPipeError):
        if sys.argv[1:]:
            while own.connect_ex(_SOCKET):
                time.sleep(0.05)
            serve(sys.argv[1], sys.stdin.buffer, sys.stdout.buffer)
        else:
            own.bind(_SOCKET)
            own.listen()
            own.settimeout(_CONNECT_SECONDS)
            own.accept()[0].recv(1)


if __name__ == "__main__":
    _main()
