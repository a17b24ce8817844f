"""Speeds up a small model's steps on CPUs, by keeping gloo's threads from spinning against each other.

A thread that wakes up may take the core from one that holds a connection's lock. gloo's socket thread then spins on
that lock for the rest of its time slice, which is longer than a small model's step. So we put the threads that run
gloo's collectives under Linux's `SCHED_BATCH` policy, with which a waking thread does not take another's core.
"""

import contextlib
import os
from pathlib import Path

from torch import nn

# DDP's first bucket. Past it, all-reduces run beside the backward pass, and should start at once.
_SMALL_BYTES = 2**20


def tune_for(model: nn.Module) -> None:
    """Not the socket thread: on cores that other processes fill, each of its messages would wait for a time slice."""
    if sum(each.numel() * each.element_size() for each in model.parameters() if each.requires_grad) > _SMALL_BYTES:
        return
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids this
            thread = int(name.parent.name)
            if name.read_bytes() == b"pt_gloo_runloop\n" and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
