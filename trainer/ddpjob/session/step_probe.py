"""Tells the agent how long this worker has been inside one call of a training step, so that it can report a stall.

A long time without a step proves nothing, since a loop's body may hold an evaluation. But a single backward pass that
does not return is a stall. A thread finds such a call by looking at the stack. It looks only while no step ends, so
ordinary steps pay nothing for this.
"""

import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import ClassVar

from ddpjob.wire import own_stack
from ddpjob.wire.counters import Counters

_LOOK_SECONDS = 0.5
_IDLE_NANOSECONDS = 10**9
# By the end of a file's path.
_STEP_CALLS = {
    "torch/autograd/__init__.py": {"backward"},
    "torch/optim/optimizer.py": {"wrapper"},  # around each optimizer's `step`
    "torch/nn/utils/clip_grad.py": {"clip_grad_norm_"},
    "torch/amp/grad_scaler.py": {"step"},
    "transformers/trainer.py": {"training_step"},
    "loops/optimization/automatic.py": {"run"},  # Lightning's
    "loops/optimization/manual.py": {"run"},
}
# Trainer's loop. As the innermost frame, it waits for the GPU to finish a step.
_TRAINER_LOOPS = {"_run_epoch", "_inner_training_loop"}
# A new shape may be compiled in any step, and on any thread.
_COMPILING = re.compile(r"_dynamo/convert_frame|_inductor/compile_fx|triton/(compiler|runtime/autotuner)|cpp_extension")
# A step may do these now and then, as a `training_step` that samples text does.
_SIDE_WORK = re.compile(r"eval|valid|predict|generate|save", re.IGNORECASE)


class StepProbe:
    # A process has one at most.
    _running: ClassVar["StepProbe | None"] = None

    @classmethod
    def follow(cls, counters: Counters) -> None:
        """From the thread that trains."""
        if cls._running is None or cls._running._pid != os.getpid():
            cls._running = cls(counters)
        cls._running._counters, cls._running._trainer = counters, threading.get_ident()

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._pid, self._trainer = os.getpid(), threading.get_ident()
        self._call: tuple[int, ...] | None = None
        self._since = 0
        threading.Thread(target=self._serve, name="ddpjob-step-probe", daemon=True).start()

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must wake the script's own threads
        while True:
            time.sleep(_LOOK_SECONDS)
            counters, now = self._counters, time.monotonic_ns()
            call, is_known = self._look(counters) if now - counters.last_progress > _IDLE_NANOSECONDS else (None, False)
            if call != self._call or not is_known:
                counters.longest_step_call = max(counters.longest_step_call, counters.in_step_call)
                self._call, self._since = call, now
            counters.in_step_call, counters.probed_at = now - self._since, now

    def _look(self, counters: Counters) -> tuple[tuple[int, ...] | None, bool]:
        """The outermost call of a step that is running, and whether it has been seen before."""
        stacks = {thread: list(_outwards(frame)) for thread, frame in own_stack.innermost_frames().items()}
        own = stacks.get(self._trainer, [])
        if any(_COMPILING.search(frame.f_code.co_filename) for stack in stacks.values() for frame in stack):
            return None, False
        if own and own[0].f_code.co_name in _TRAINER_LOOPS and own[0].f_code.co_filename.endswith("/trainer.py"):
            return (id(own[0]), own[0].f_lasti, counters.last_progress), True
        depth = max((depth for depth, frame in enumerate(own) if _is_a_step_call(frame)), default=None)
        if depth is None or any(_SIDE_WORK.search(frame.f_code.co_name) for frame in own[:depth]):
            return None, False
        # Holding the frame would keep its tensors alive, and the next call may get its id. So it gets a mark.
        is_marked, own[depth].f_trace_lines = not own[depth].f_trace_lines, False
        return (id(own[depth]),), is_marked


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_a_step_call(frame: FrameType) -> bool:
    code = frame.f_code
    return any(code.co_name in names and code.co_filename.endswith(file) for file, names in _STEP_CALLS.items())
