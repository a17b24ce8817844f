"""Keeps the rows that Lightning's `CSVLogger` wrote before a fault.

The logger deletes any `metrics.csv` that it finds at its start. We keep the file if an earlier attempt of this job
wrote it, and replace only the rows of the steps that are repeated.
"""

import contextlib
import csv
import functools
import io
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpjob.files import replace_file
from ddpjob.trackers.own.memory import Memory

# A step has several rows, such as one for training and one for validation. Their columns tell them apart.
_Key = tuple[str, frozenset[str]]


class _EarlierRows:
    """The rows at the top of the file. Each gives way when this attempt logs it again."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.columns, rows = self._read()
        self._write(self.columns, rows)
        self._count, self._keys = len(rows), set(map(_key_of, rows))

    def make_way_for(self, new_rows: list[Mapping[str, object]]) -> None:
        if repeated := self._keys.intersection(map(_key_of, new_rows)):
            columns, rows = self._read()
            kept = [row for row in rows[: self._count] if _key_of(row) not in repeated]
            self._write(columns, kept + rows[self._count :])
            self._count, self._keys = len(kept), self._keys - repeated

    def _read(self) -> tuple[list[str], list[dict[str, str]]]:
        whole_lines = self._file.read_bytes().rpartition(b"\n")[0]  # a kill may have cut the last one off
        reader = csv.DictReader(io.StringIO(f"{whole_lines.decode()}\n", newline=""))
        if not reader.fieldnames:
            raise ValueError("no header")
        return list(reader.fieldnames), list(reader)

    def _write(self, columns: list[str], rows: list[dict[str, str]]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), columns)
        writer.writeheader()
        writer.writerows(rows)
        replace_file(self._file, text.getvalue())


def _key_of(row: Mapping[str, object]) -> _Key:
    return str(row.get("step")), frozenset(name for name, value in row.items() if value not in ("", None))


def keep_rows(module: ModuleType, memory: Memory) -> None:
    writer_class = module._ExperimentWriter
    clear_folder, save = writer_class._check_log_dir_exists, writer_class.save

    @functools.wraps(clear_folder)
    def clear_unless_ours(writer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # as when there is no file yet, or it is not on a local path
            if not memory.is_inherited and _was_opened_before(writer.metrics_file_path, memory):
                earlier = _EarlierRows(Path(writer.metrics_file_path))
                writer.metrics_keys.extend(earlier.columns)
                writer._ddpjob_earlier_rows = earlier
                return None
        return clear_folder(writer, *args, **kwargs)

    @functools.wraps(save)
    def save_without_repeats(writer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if earlier := getattr(writer, "_ddpjob_earlier_rows", None):
                earlier.make_way_for(writer.metrics)
        return save(writer, *args, **kwargs)

    writer_class._check_log_dir_exists, writer_class.save = clear_unless_ours, save_without_repeats


def _was_opened_before(file: str, memory: Memory) -> bool:
    topic = f"rows of {memory.name_of(file)}"
    if memory.recall(topic) is None:
        memory.remember(topic, "ours")
        return False
    return True
