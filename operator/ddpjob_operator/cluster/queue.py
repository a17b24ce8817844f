"""Runs one reconcile at a time for each job, however often the job is woken, and backs off after errors."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from ddpjob_operator.cluster.api import ApiError

_MAX_BACK_OFF_SECONDS = 10.0
_log = logging.getLogger(__name__)

# Takes a job's uid, and returns when to run again if nothing wakes the job before. None: never.
Reconcile = Callable[[str], Awaitable[float | None]]


class Queue:
    def __init__(self) -> None:
        self._reconcile: Reconcile | None = None
        self._woken: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def wake(self, uid: str) -> None:
        if uid not in self._woken:
            self._woken[uid] = asyncio.Event()
            if self._reconcile is not None:
                self._spawn(self._reconcile, uid)
        self._woken[uid].set()

    def start(self, reconcile: Reconcile) -> None:
        """Until now wake-ups were only collected: a decision on a half-filled cache would be wrong."""
        self._reconcile = reconcile
        for uid in self._woken:
            self._spawn(reconcile, uid)

    def stop(self) -> None:
        self._reconcile = None
        for task in self._tasks:
            task.cancel()

    def _spawn(self, reconcile: Reconcile, uid: str) -> None:
        task = asyncio.create_task(self._drain(reconcile, uid))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _drain(self, reconcile: Reconcile, uid: str) -> None:
        woken, back_off = self._woken[uid], 0.0
        while True:
            woken.clear()
            try:
                delay, back_off = await reconcile(uid), 0.0
            except Exception as error:  # one job's trouble must hold up no other
                if not isinstance(error, ApiError):
                    _log.exception("reconciling %s", uid)
                elif error.status != 409:
                    _log.warning("reconciling %s: %s", uid, error)
                back_off = min(_MAX_BACK_OFF_SECONDS, 2 * back_off or 0.02)
                await asyncio.sleep(back_off)
                continue
            if delay is None and not woken.is_set():
                del self._woken[uid]
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(woken.wait(), delay)
