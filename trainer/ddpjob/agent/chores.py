"""Repeats a piece of work on a thread of its own, so that the agent's main loop never waits for it.

A chore, such as sending files to a bucket, runs at intervals, and at once when somebody asks for it.
"""

import threading
import time
from collections.abc import Callable

from ddpjob.errors import Error

# Rounds that cost much, as a look at a hundred thousand files does, come less often.
_SHARE_OF_A_CORE, _MOST_SECONDS = 0.05, 20.0


class Chore:
    def __init__(self, name: str, work: Callable[[bool], None], seconds: float, on_change: Callable[[], None]) -> None:
        """`work` is told whether somebody waits for it. After an OSError or an Error it is tried again."""
        # Of the last round.
        self.failure: OSError | Error | None = None
        self._began_at: float | None = None
        self._work = work
        self._seconds = seconds
        self._on_change = on_change
        self._asked = self._done = 0
        self._news = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name=f"ddpjob-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ask(self) -> int:
        """Returns a ticket, which is served once a round that began after this call has succeeded."""
        with self._news:
            self._asked += 1
            self._news.notify_all()
            return self._asked

    def has_served(self, ticket: int) -> bool:
        return self._done >= ticket

    def has_worked_for(self, seconds: float) -> bool:
        """In one round."""
        began_at = self._began_at
        return began_at is not None and time.monotonic() > began_at + seconds

    def wait_for(self, ticket: int) -> None:
        with self._news:
            self._news.wait_for(lambda: self.has_served(ticket))

    def _serve(self) -> None:
        while True:
            ticket, self._began_at = self._asked, time.monotonic()
            used = time.thread_time()
            try:
                self._work(ticket > self._done)
            except (OSError, Error) as error:
                self.failure = error
                self._on_change()
                time.sleep(self._seconds)
                continue
            is_news = self.failure is not None or ticket > self._done
            with self._news:
                self.failure, self._done, self._began_at = None, ticket, None
                self._news.notify_all()
            if is_news:
                self._on_change()
            with self._news:
                pause = min(_MOST_SECONDS, max(self._seconds, (time.thread_time() - used) / _SHARE_OF_A_CORE))
                self._news.wait_for(lambda: self._asked > self._done, pause)
