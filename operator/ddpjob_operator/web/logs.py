"""Streams a job's log to the browser.

Each line of the response is a JSON list of log lines. The first list has the past lines, and later ones have new lines.
"""

import json
import queue
import re
import threading
from collections.abc import Iterable, Mapping

from ddpjob_operator.client.log_lines import LogLine, LogQuery
from ddpjob_operator.errors import Error
from ddpjob_operator.web.fields import whole_number
from ddpjob_operator.web.places import Log
from ddpjob_operator.web.threads import Send

_USUAL_LINES, _MAX_LINES = 1000, 20_000
_MAX_CHARACTERS = 10_000
_SEND_SECONDS = 0.25
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def query_of(asked: Mapping[str, str]) -> LogQuery:
    def whole(name: str) -> int | None:
        return whole_number(asked, name) if asked.get(name) else None

    return LogQuery(
        min(whole("tail") or _USUAL_LINES, _MAX_LINES), whole("rank"), whole("attempt"), asked.get("search", "")
    )


def stream(log: Log, send: Send, has_left: threading.Event) -> None:
    """Returns when the browser has left, or when the log cannot be read any more. The page then asks again."""
    send(_encoded(log.so_far()))
    news: queue.SimpleQueue[LogLine] = queue.SimpleQueue()

    def is_over() -> bool:
        if has_left.is_set():  # a log that is over would still wait for its last lines
            raise ConnectionAbortedError
        return False

    def follow() -> None:
        try:
            for line in log.following(is_over):
                news.put(line)
        except (Error, ConnectionAbortedError):
            has_left.set()

    threading.Thread(target=follow, name="ddpjob-page-log", daemon=True).start()
    while not has_left.wait(_SEND_SECONDS):
        if lines := [news.get() for _ in range(news.qsize())]:
            send(_encoded(lines[-_MAX_LINES:]))


def _encoded(lines: Iterable[LogLine]) -> bytes:
    rows = [[line.attempt, line.source, _COLOURS.sub("", line.text[:_MAX_CHARACTERS])] for line in lines]
    return f"{json.dumps(rows)}\n".encode()
