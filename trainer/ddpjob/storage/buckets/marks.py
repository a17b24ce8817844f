"""Lets a rank on any node wait until everything that rank 0 has saved so far has reached the bucket.

Rank 0 writes a rising number, the mark, to a local file. Its agent uploads that file only after everything that was
written before it. So a rank that sees the mark in the bucket knows that the rest is there too.
"""

import contextlib
import itertools
import os
import time
from pathlib import Path

from ddpjob.files import replace_file
from ddpjob.storage.buckets.client import Bucket

NAME = ".sent-up-to"
_POLL_SECONDS = 0.2
_counts = itertools.count(1)
_writers: dict[int, str] = {}


def leave(output_dir: Path) -> str:
    """Raises OSError."""
    mark = f"{_writers.setdefault(os.getpid(), os.urandom(8).hex())} {next(_counts)}"
    replace_file(output_dir / NAME, mark)
    return mark


def read_local(output_dir: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return (output_dir / NAME).read_bytes()
    return None


def wait_for(bucket: Bucket, mark: str, deadline: float) -> None:
    """Raises OSError. `deadline` is by `time.monotonic`."""
    writer, count = mark.split()
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, ValueError):
            found_writer, found_count = bucket.read(NAME).decode().split()
            if found_writer == writer and int(found_count) >= int(count):
                return
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(0, "rank 0's node has not sent its checkpoints and files there")
