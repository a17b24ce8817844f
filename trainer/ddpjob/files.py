"""Helpers for a job's output folder, which both the operator and the trainer use.

They replace small files such as `status.json` atomically, and put a deadline on calls to a volume that may hang. They
also notice when a user has named a checkpoint where an output folder was meant.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

STATUS_FILE = "status.json"


def replace_file(path: Path, text: str, mode: int = 0o666) -> None:
    """Raises OSError, with an earlier file left as it was."""
    unfinished = path.with_name(f".{path.name}-{os.urandom(4).hex()}")
    try:
        unfinished.touch(mode, exist_ok=False)
        # JSON can hold half a surrogate pair, which UTF-8 cannot.
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")
        unfinished.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise


def leave_file(path: Path, text: str, mode: int = 0o666) -> None:
    """In a job's output folder, where the checkpoints report a full volume."""
    with contextlib.suppress(OSError):
        replace_file(path, text, mode)


def within(seconds: float, work: Callable[[], object]) -> bool:
    """For a call to a volume, which may block for ever. False if `work` is still going on, on a thread of its own."""
    thread = threading.Thread(target=work, name="ddpjob-file", daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def why_no_output_folder(folder: Path) -> str | None:
    """A run in a checkpoint would find nothing to resume, and start from step 0."""
    with contextlib.suppress(OSError, RuntimeError):  # making the folder then says what is wrong with it
        real = folder.resolve()
        if real.name == "checkpoints" and _has_checkpoints(real) and not _has_checkpoints(real / "checkpoints"):
            return f"{folder} holds a run's checkpoints, and is no output folder. To resume that run, use {real.parent}"
        # A named checkpoint is a link to checkpoints/named/<name>/<folder>.
        above = [each for each in real.parents[:3] if each.name == "checkpoints" and each.is_dir()]
        is_checkpoint = (real / "manifest.json").is_file() and (real / "state.pt").is_file()
        is_mistyped = re.fullmatch(r"step-\d+(-a\d+)?", real.name) and _has_checkpoints(real.parent)
        if is_checkpoint or (is_mistyped and real.parent in above):
            resume = (
                f"To resume its run from the newest checkpoint, use {above[0].parent}"
                if above
                else "To resume from it, move it to OUT/checkpoints/step-<its step>-a1, and use OUT"
            )
            return (
                f"{folder} names a checkpoint, and not an output folder. {resume}. To start a new run from its "
                "weights, give it as checkpoint.initFrom"
            )
    return None


def _has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("step-*-a*/manifest.json"))


def leave_status(output_dir: Path, status: str) -> None:
    """`status` is the job's status as JSON."""
    leave_file(output_dir / STATUS_FILE, f"{status}\n")
