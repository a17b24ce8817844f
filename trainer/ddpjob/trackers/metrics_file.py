"""Writes `metrics.jsonl`, which has one line for each step in which the script has reported values.

When a run resumes from an earlier step, the later lines are cut off. So the steps stay in ascending order, and none
appears twice.
"""

import bisect
import errno
import json
import math
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

NAME = "metrics.jsonl"

_STEP = re.compile(rb'\{"step": (\d+)[,}]')
_COPY_BYTES = 2**20
_strict = json.JSONEncoder(allow_nan=False).encode


def line_for(step: int, values: Mapping[str, float]) -> bytes:
    row: dict[str, float | str] = {"step": step, **values}
    if "step" in values:
        row["reported_step"], row["step"] = row["step"], step
    try:
        return f"{_strict(row)}\n".encode()
    except ValueError:  # JSON has no NaN or infinity
        spelt = {name: value if math.isfinite(float(value)) else str(value) for name, value in row.items()}
        return f"{_strict(spelt)}\n".encode()


def step_of(line: bytes) -> float:
    """A line that was cut off comes after every step, and one that is not ours before."""
    if not line.endswith(b"\n"):
        return math.inf
    return int(found[1]) if (found := _STEP.match(line)) else -1


def end_of_step(descriptor: int, step: float) -> int:
    """Where the first line after `step` begins."""
    with open(descriptor, "rb", closefd=False) as file:

        def line_from(position: int) -> tuple[int, bytes]:
            file.seek(max(position - 1, 0))
            if position:
                file.readline()
            return file.tell(), file.readline()

        positions = range(file.seek(0, os.SEEK_END) + 1)
        return line_from(bisect.bisect_right(positions, step, key=lambda at: step_of(line_from(at)[1])))[0]


class WrittenByAnother(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EEXIST, "the script writes a file of that name itself, which is left as it is")


def _begins_as_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return step_of(file.readline(_COPY_BYTES)) >= 0
    except FileNotFoundError:
        return True


class MetricsFile:
    def __init__(self, folder: Path, step: int) -> None:
        """Puts a copy in the file's place, so that a node that was given up for lost writes into the void."""
        self.path = folder / NAME
        self._given_up = folder / f".{NAME}-is-the-scripts"
        if self._given_up.exists() or not _begins_as_ours(self.path):
            raise WrittenByAnother
        copy = folder / f".{NAME}-{secrets.token_hex(4)}" if self.path.exists() else self.path
        self._descriptor = os.open(copy, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if copy != self.path:
                self._copy_up_to(step)
                copy.replace(self.path)
        except OSError:
            copy.unlink()
            self.close()
            raise
        # `_size` ends with the last whole line, and `_end` with the last byte that was written.
        self._size, self._end, self._last_line = 0, os.fstat(self._descriptor).st_size, b""
        self.roll_back(step)

    @property
    def last_step(self) -> float:
        return step_of(self._last_line) if self._last_line else -1

    def is_in(self, folder: Path) -> bool:
        """False too once another node has taken over."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), (folder / NAME).stat())
        except OSError:
            return False

    def roll_back(self, step: int) -> None:
        self._check_it_is_ours()
        self._size = self._end = end_of_step(self._descriptor, step)
        os.ftruncate(self._descriptor, self._size)
        start = max(0, self._size - _COPY_BYTES)
        self._last_line = (os.pread(self._descriptor, self._size - start, start).splitlines(True) or [b""])[-1]

    def append(self, lines: Iterable[bytes]) -> None:
        """A second line for the last step is merged into it. After an OSError the same lines may be given again."""
        written = [self._last_line]
        last_step = self.last_step
        for line in lines:
            if (step := step_of(line)) > last_step:
                written.append(line)
                last_step = step
            elif step == last_step:
                written[-1] = f"{json.dumps(json.loads(written[-1]) | json.loads(line))}\n".encode()
        start, data = self._size - len(self._last_line), b"".join(written)
        if data == self._last_line:
            return
        self._check_it_is_ours()
        done = len(self._last_line) if written[0] == self._last_line else 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], start + done)
            self._end = max(self._end, start + done)
        if start + done < self._end:
            os.ftruncate(self._descriptor, start + done)
        self._size, self._end, self._last_line = start + done, start + done, written[-1]

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _check_it_is_ours(self) -> None:
        if os.fstat(self._descriptor).st_size != self._end:
            self._given_up.touch()
            raise WrittenByAnother

    def _copy_up_to(self, step: int) -> None:
        with self.path.open("rb") as old, open(self._descriptor, "wb", closefd=False) as new:
            size = end_of_step(old.fileno(), step)
            for start in range(0, size, _COPY_BYTES):
                new.write(os.pread(old.fileno(), min(_COPY_BYTES, size - start), start))
