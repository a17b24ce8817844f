"""Small files that a reader sees whole or not at all."""

import contextlib
import os
from pathlib import Path

STATUS_FILE = "status.json"


def replace_file(path: Path, text: str) -> None:
    """Raises OSError, with an earlier file left as it was."""
    unfinished = path.with_name(f".{path.name}-{os.urandom(4).hex()}")
    try:
        # JSON can hold half a surrogate pair, which UTF-8 cannot.
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")
        unfinished.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise


def leave_file(path: Path, text: str) -> None:
    """In a job's output folder, where the checkpoints report a full volume."""
    with contextlib.suppress(OSError):
        replace_file(path, text)


def leave_status(output_dir: Path, status: str) -> None:
    """`status` is the job's status as JSON."""
    leave_file(output_dir / STATUS_FILE, f"{status}\n")
