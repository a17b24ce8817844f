"""Holds back a copy of rank 0's state until the ranks have confirmed that their replicas are equal.

When rank 0 alone calls `save`, the other ranks may be in their next step already. So rank 0 makes its copy at once, and
the ranks are compared at the first step that none has passed. Until then the copy is not published, so a fault simply
loses it.
"""

import math
import threading
from typing import NamedTuple

from ddpjob.session.writer import Held


class _Waiting(NamedTuple):
    step: int
    copy: Held


class HeldCopies:
    def __init__(self, is_checked: bool) -> None:
        # State up to this step may be stored.
        self.vouched_step = -1.0 if is_checked else math.inf
        self._waiting: list[_Waiting] = []
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, step: int, copy: Held) -> None:
        with self._lock:
            self._waiting.append(_Waiting(step, copy))
        self.release(self.vouched_step)  # the verdict may have come while the copy was made

    def release(self, step: float, only_names: bool = False) -> bool:
        """Stores the copies up to `step`. True if `only_names` has cost a commit."""
        with self._lock:
            self.vouched_step = max(self.vouched_step, step)
            due = [each.copy for each in self._waiting if each.step <= step]
            for copy in due:
                copy.store(only_names)
            self._waiting = [each for each in self._waiting if each.step > step]
        return only_names and any(copy.commits or copy.is_last for copy in due)
