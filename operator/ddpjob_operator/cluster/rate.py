"""Limits the rate of the operator's requests to the API server.

Waiting requests are served by priority, so that a flood of new jobs cannot delay the recovery of a running one.
"""

import asyncio
import contextvars
import enum
import heapq
import itertools
import time


class Priority(enum.IntEnum):
    RECOVERY = 0
    START = 1
    BACKGROUND = 2


# Set by a task, for all its requests.
priority = contextvars.ContextVar("priority", default=Priority.START)


class RateLimit:
    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = time.monotonic()
        self._waiting: list[tuple[Priority, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        """Something more pressing than background work is waiting."""
        return bool(self._waiting) and self._waiting[0][0] < Priority.BACKGROUND

    async def acquire(self) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority.get(), next(self._arrivals), turn))
        self._grant()
        await turn

    def hold_off(self, seconds: float) -> None:
        """As the API server asks with a 429."""
        self._refill()
        self._tokens = min(self._tokens, -seconds * self._per_second)

    def _refill(self) -> None:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second)
        self._counted_at = now

    def _grant(self) -> None:
        self._refill()
        while self._waiting and self._tokens >= 1:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                self._tokens -= 1
                turn.set_result(None)
        if self._timer is not None:
            self._timer.cancel()
        if self._waiting:
            self._timer = asyncio.get_running_loop().call_later((1 - self._tokens) / self._per_second, self._grant)
