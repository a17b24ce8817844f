"""Recognizes a manifest among the command's arguments, and reads it from its file or from standard input."""

import contextlib
import sys
from pathlib import Path

from ddpjob_operator.errors import Error


def is_manifest(target: str) -> bool:
    return target == "-" or Path(target).suffix.lower() in (".yaml", ".yml", ".json")


def read_file(name: str) -> tuple[bytes, str]:
    """Its bytes, or enough of them to show that it is too large, and what to call it."""
    from ddpjob_operator.spec.documents import MAX_BYTES

    try:
        with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            return file.read(MAX_BYTES + 1), "standard input" if name == "-" else name
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
