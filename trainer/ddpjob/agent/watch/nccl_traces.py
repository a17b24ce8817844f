"""Asks torch's flight recorder which workers wait in an NCCL collective.

A Python stack cannot tell. The host only queues a collective, and then blocks in whatever call next needs the GPU,
such as `loss.item()`. The recorder writes a rank's trace to a file when a byte arrives in that rank's named pipe.
"""

import contextlib
import io
import os
import pickle
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

# torch appends the rank.
FILE_PREFIX = "nccl-trace-"
_PIPE_VARIABLE, _FILE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_FR_DUMP_TEMP_FILE"
_USERS_VARIABLES = {_PIPE_VARIABLE, _FILE_VARIABLE, "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"}
# torch looks at the pipe once a second.
_ANSWER_SECONDS = 2.0


class Trace(NamedTuple):
    # As torch wrote it, for its tool `torchfrtrace`.
    data: bytes
    has_open_collective: bool


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a trace holds only plain values, and not {module}.{name}")


def environment(folder: Path) -> dict[str, str]:
    """Nothing, if the user has set the recorder up for a tool of their own."""
    prefix = str(folder / FILE_PREFIX)
    return {} if _USERS_VARIABLES & os.environ.keys() else {_PIPE_VARIABLE: prefix, _FILE_VARIABLE: prefix}


def collect(folder: Path, ranks: Iterable[int]) -> dict[int, Trace]:
    """Of those ranks that use NCCL and answer in time."""
    asked = {rank for rank in ranks if _ask(folder, rank)}
    traces: dict[int, Trace] = {}
    deadline = time.monotonic() + _ANSWER_SECONDS
    while (missing := asked - traces.keys()) and time.monotonic() < deadline:
        time.sleep(0.05)
        traces |= {rank: trace for rank in missing if (trace := _read(folder / f"{FILE_PREFIX}{rank}"))}
    return traces


def _ask(folder: Path, rank: int) -> bool:
    with contextlib.suppress(OSError):
        (folder / f"{FILE_PREFIX}{rank}").unlink(missing_ok=True)
        # It fails at once where no recorder has the pipe open.
        with os.fdopen(os.open(folder / f"{FILE_PREFIX}{rank}.pipe", os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
            pipe.write(b"1")
        return True
    return False


def _read(file: Path) -> Trace | None:
    """None until the file is whole."""
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError, KeyError, TypeError, AttributeError):
        data = file.read_bytes()
        entries = _PlainValues(io.BytesIO(data)).load().get("entries", [])
        return Trace(data, any(not entry["retired"] and entry["state"] != "completed" for entry in entries))
    return None
