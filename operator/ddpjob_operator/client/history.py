"""Reads the rows of `Result.history`, from metrics.jsonl or from the copy that rank 0 prints to its log."""

import base64
import contextlib
import zlib
from collections.abc import Iterable

from ddpjob_operator.client.fit_script import HISTORY_MARK
from ddpjob_operator.errors import Error
from ddpjob_operator.report.curves import NOT_A_ROW, parse_row


def in_lines(lines: Iterable[bytes]) -> list[dict[str, float]]:
    """Passes over what is not ours: a script may write a metrics.jsonl of its own."""
    rows: list[dict[str, float]] = []
    for line in lines:
        with contextlib.suppress(*NOT_A_ROW):
            step, values = parse_row(line)
            rows.append({"step": step, **values})
    return rows


def in_log(output: Iterable[str]) -> list[dict[str, float]]:
    """From what `fit_script` has printed last."""
    parts: list[str] = []
    for _, index, part in (line.split() for line in output if line.startswith(HISTORY_MARK)):
        parts[int(index) :] = [part]
    try:
        return in_lines(zlib.decompress(base64.b64decode("".join(parts))).splitlines()) if parts else []
    except (ValueError, zlib.error):
        raise Error("the log has lost a part of it") from None
