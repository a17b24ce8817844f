"""The mailbox between the agents and the lifecycle: each agent's last report, and the order that waits for it.

The hub also measures how long each agent has been silent. It lives only in memory, and may be lost at any time, since
an agent sends its whole state with every call.
"""

import asyncio
import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ddpjob.wire.protocol import POLL_SECONDS, AgentState, Answer, Call, Directive
from ddpjob_operator.lifecycle.situation import Node

_TICK_SECONDS = 0.5
_NO_PROGRESS = {"progress": None}


class Caller(NamedTuple):
    job_uid: str
    node: str


@dataclass
class _Line:
    heard_at: float
    sequence: int = 0
    open_calls: int = 0
    open_reviews: int = 0
    state: AgentState | None = None
    directive: Directive | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def news_for(self, call: Call) -> Directive | None:
        return None if self.directive is None or self.directive.gist == call.following else self.directive


class Hub:
    def __init__(self, on_news: Callable[[str], None]) -> None:
        """`on_news` gets the uid of a job that needs a new decision."""
        self._on_news = on_news
        self._lines: defaultdict[str, dict[str, _Line]] = defaultdict(dict)
        self._listened_seconds = 0.0

    async def keep_time(self) -> None:
        """Silence is measured on this clock, which stands still while this process is stopped or starved."""
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            self._listened_seconds += min(time.monotonic() - before, 2 * _TICK_SECONDS)

    async def answer(self, caller: Caller, call: Call) -> Answer:
        line = self._line(*caller)
        line.heard_at = self._listened_seconds
        if call.sequence > line.sequence:
            before, line.sequence, line.state = line.state, call.sequence, call.state
            stopping = line.directive is not None and line.directive.action in ("save", "stop")
            if stopping or before is None or vars(before) | _NO_PROGRESS != vars(call.state) | _NO_PROGRESS:
                self._on_news(caller.job_uid)
        if call.following is not None and line.news_for(call) is None:
            line.open_calls += 1
            try:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(line.changed.wait(), POLL_SECONDS)
            finally:  # the server cancels this when the caller hangs up
                line.open_calls -= 1
        return Answer(line.news_for(call))

    def excuse(self, caller: Caller) -> None:
        self._line(*caller).heard_at = self._listened_seconds

    @contextlib.contextmanager
    def reviewing(self, caller: Caller) -> Iterator[None]:
        """Someone claims to be `caller`. Meanwhile it is not silent, but only `excuse` starts its silence anew."""
        line = self._line(*caller)
        line.open_reviews += 1
        try:
            yield
        finally:
            line.open_reviews -= 1

    def with_agent(self, job_uid: str, node: Node) -> Node:
        line = self._line(job_uid, node.name)
        silent_seconds = 0.0 if line.open_reviews else self._listened_seconds - line.heard_at
        return dataclasses.replace(node, agent=line.state, silent_seconds=silent_seconds, hung_up=not line.open_calls)

    def announce(self, job_uid: str, directives: Mapping[str, Directive], existing: set[str]) -> None:
        lines = self._lines[job_uid]
        for name in lines.keys() - existing:
            del lines[name]
        for name, directive in directives.items():
            if (line := lines.get(name)) is None:
                continue
            before, line.directive = line.directive, directive
            if before is None or before.gist != directive.gist:
                line.changed.set()
                line.changed = asyncio.Event()

    def forget(self, job_uid: str) -> None:
        self._lines.pop(job_uid, None)

    def _line(self, job_uid: str, node: str) -> _Line:
        lines = self._lines[job_uid]
        if node not in lines:
            lines[node] = _Line(heard_at=self._listened_seconds)
        return lines[node]
