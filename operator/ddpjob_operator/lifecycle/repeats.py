"""Counts how often an exception comes back at the same step with the same traceback.

A restart will not cure such an error, so `restarts.py` can fail the job before it has used up its restarts.
"""

import hashlib
import re

from ddpjob_operator.lifecycle.blame import Fault
from ddpjob_operator.spec.status import Recovery, RepeatedError

LIMIT = 3
_FRAME = re.compile(r'^  File ".*", line \d+.*', re.MULTILINE)


def counted(recovery: Recovery, fault: Fault | None, lasted_long: bool) -> RepeatedError | None:
    """What is to be remembered after `fault`. A kill or a lost pod in between changes nothing."""
    known = recovery.repeated_error
    if fault is None or fault.step is None or not fault.counts:
        return known
    if fault.step == 0 and lasted_long and not fault.resumes:  # it may well train, in a way that we cannot count
        return None
    # The frames and the exception's class count. Its text may hold a rank, an address or a time.
    message = fault.record.message
    frames_end = message.rfind('\n  File "') + 1
    last_class = re.search(r"^[A-Za-z_][\w.]*", message[frames_end:], re.MULTILINE)
    outline = [*_FRAME.findall(message), last_class and last_class[0]]
    traceback = hashlib.sha256(repr(outline).encode()).hexdigest()[:16]
    is_same = known is not None and (known.step, known.traceback) == (fault.step, traceback)
    return RepeatedError(step=fault.step, traceback=traceback, times=known.times + 1 if known and is_same else 1)
