"""One rank's connection to the relay (`relay.py`), through which the ranks agree on a snapshot and send their parts.

It has threads of its own, so it can answer the relay while the rank trains or waits in a collective.
"""

import contextlib
import functools
import operator
import os
import queue
import socket
import threading
from collections.abc import Callable

from ddpjob.snapshots.comparisons import Digests, Verdict
from ddpjob.snapshots.relay import Ask, CompleteSet, Door, LostSet, Part, Plan

# None says that the relay is gone.
News = CompleteSet | LostSet | Verdict | None


class Peers:
    def __init__(self, door: Door, rank: int, on_news: Callable[[News], None]) -> None:
        """`on_news` runs in another thread."""
        self._line = door.enter(rank)
        self._on_news = on_news
        # The first step whose safe point this rank has not passed.
        self._next_step = 0
        # It has offered a step, and must not pass a safe point before it knows the plan.
        self._awaits_plan = False
        self._plans: list[Plan] = []
        self._changed = threading.Condition()
        # A thread of its own sends, or a large part and a large set could block each other.
        self._outbox: queue.SimpleQueue[Plan | Part | Digests | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send, name="ddpjob-to-relay", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="ddpjob-from-relay", daemon=True)
        self._is_cut_off = False
        self._sender.start()
        self._listener.start()

    def plan_for(self, step: int, wish: Plan | None) -> Plan | None:
        """What all ranks do at this safe point. A `wish` is met here, or at the first one that no rank has passed."""
        if wish is None:
            # No lock, for a step's sake. We write and then read, and `_offer` does so too: one of us sees the other.
            self._next_step = step + 1
            if not self._awaits_plan and not self._plans:
                return None
        with self._changed:
            self._changed.wait_for(self._is_settled)
            if wish is not None and not any(plan.covers(wish) for plan in self._plans):
                self._offer(wish)
                self._changed.wait_for(self._is_settled)
            self._next_step = step + 1
            due = [plan for plan in self._plans if plan.step <= step]
        return functools.reduce(operator.or_, due) if due else None

    def wish_ahead(self, wish: Plan) -> None:
        """For a later step than this rank's own."""
        with self._changed:
            self._changed.wait_for(self._is_settled)
            if not any(plan.covers(wish) for plan in self._plans):
                self._offer(wish)

    def note_done(self, step: int) -> None:
        with self._changed:
            self._plans = [plan for plan in self._plans if plan.step > step]

    def send(self, message: Part | Digests) -> None:
        self._outbox.put(message)

    def flush(self, seconds: float) -> None:
        """Returns once the last part is on its way."""
        self._outbox.put(None)
        self._sender.join(seconds)

    def hang_up(self) -> None:
        """Ends the listener, and with the last rank the relay. Closing would not, while a fork has the socket too."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._line.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)

    def _is_settled(self) -> bool:
        return not self._awaits_plan or self._is_cut_off

    def _offer(self, wish: Plan | None) -> None:
        self._awaits_plan = True
        self._outbox.put(wish or Plan(self._next_step))

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._line.send(message)

    def _listen(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):  # rank 0 has ended, which the next collective will show
                while True:
                    self._hear(self._line.recv())
        finally:
            with self._changed:
                self._is_cut_off = True
                self._changed.notify_all()
            self._on_news(None)

    def _hear(self, message: Ask | Plan | CompleteSet | LostSet | Verdict) -> None:
        if isinstance(message, CompleteSet | LostSet | Verdict):
            self._on_news(message)
            return
        with self._changed:
            if isinstance(message, Plan):
                self._plans.append(message)
                self._awaits_plan = False
                self._changed.notify_all()
            elif not self._awaits_plan:
                self._offer(None)
