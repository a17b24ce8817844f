"""Counts the steps of a script that ddpjob does not protect, so that the job's status still shows its progress.

It uses torch's global hook for optimizer steps, so the script need not know of ddpjob. It saves nothing and changes
nothing. The agent gets the step count, the pace, and a way to ask for the worker's stack.
"""

import atexit
import contextlib
import os
import time
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpjob.session import going_back, profiling
from ddpjob.session.agent_link import EXIT_SECONDS, AgentLink
from ddpjob.session.step_probe import StepProbe
from ddpjob.session.stopwatch import OwnTime
from ddpjob.wire.counters import Counters
from ddpjob.wire.messages import Capabilities, Hello, Inexact
from ddpjob.wire.settings import JobSettings

# A rank's own time takes a hook in the backward pass, so only one step in this long is timed.
_SAMPLE_NANOSECONDS = 10**8


def observe() -> None:
    register_optimizer_step_post_hook(_Observer().after_step)


class _Observer:
    def __init__(self) -> None:
        self._rank = int(os.environ.get("RANK", 0))
        self._settings = JobSettings.from_environment()
        self._link: AgentLink | None = None
        self._is_on = True
        # The ids of the optimizers that have stepped in this step. A GAN's two make one step.
        self._stepped: set[int] = set()
        self._timer: _StepTimer | None = None
        os.register_at_fork(after_in_child=self._turn_off)

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # counting would break the graph, which `fullgraph=True` forbids
            return
        # A later link is that of `ddpjob.protect` or `ddpjob.init`, which do their own counting.
        if not self._is_on or AgentLink.latest is not self._link:
            return
        if (link := self._link or self._join(optimizer)) is None:
            return
        counters, now = link.counters, time.monotonic_ns()
        counters.last_progress = now
        if self._stepped and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            return
        self._stepped = {id(optimizer)}
        counters.step += 1
        counters.steps_done += 1
        counters.stepped_at = now
        if self._timer is not None and now >= self._timer.due_at:
            self._timer.after_step(optimizer, now)
        if counters.profile_steps and not _is_capturing():
            profiling.after_step()

    def _join(self, optimizer: Optimizer) -> AgentLink | None:
        self._is_on = False
        going_back.refuse_if_only_watched(self._settings)
        with contextlib.suppress(OSError, EOFError, KeyError):  # the script may have cleared its environment
            self._link = link = AgentLink(Hello(None, self._rank, Capabilities()))
            self._is_on, self._timer = True, _StepTimer(link.counters)
            atexit.register(self._at_exit, link)
            if AgentLink.why_watched is not None:
                link.tell(Inexact(AgentLink.why_watched))
            for file in link.slot_files:
                os.close(file)
            link.counters.step, link.counters.began_at = _steps_before(optimizer), time.monotonic_ns()
            StepProbe.follow(link.counters)
        return self._link

    def _at_exit(self, link: AgentLink) -> None:
        if self._is_on:
            profiling.finish()
            link.counters.allow(EXIT_SECONDS)

    def _turn_off(self) -> None:
        self._is_on = False


def _steps_before(optimizer: Optimizer) -> int:
    """A script that resumes by itself has loaded its optimizer's count, where the optimizer has one."""
    state = next(iter(optimizer.state.values()), None)
    with contextlib.suppress(TypeError, KeyError, ValueError, RuntimeError, IndexError):
        return max(0, int(state["step"]) - 1) if not _is_capturing() else 0  # type: ignore[index]
    return 0


def _is_capturing() -> bool:
    """While a CUDA graph is recorded, nothing may ask the GPU for a result."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _StepTimer:
    """Times a step now and then, up to the first layer's gradient. The rest is mostly the wait for other ranks."""

    def __init__(self, counters: Counters) -> None:
        # By `time.monotonic_ns`. While a step is timed, it lies in the past.
        self.due_at = 0
        self._counters = counters
        self._own_time: OwnTime | None = None
        self._hook: Any = None

    def after_step(self, optimizer: Optimizer, now: int) -> None:
        if _is_capturing():
            return
        if self._hook is not None and self._own_time is not None:
            self._hook.remove()
            self._own_time.end_step()
            self._hook, self.due_at = None, now + _SAMPLE_NANOSECONDS
            return
        trained = (each for group in optimizer.param_groups for each in group["params"])
        if (first := next((each for each in trained if each.requires_grad and each.is_leaf), None)) is not None:
            self._own_time = self._own_time or OwnTime(self._counters, first.device)
            self._own_time.start_over()
            self._hook = first.register_post_accumulate_grad_hook(self._after_backward)

    def _after_backward(self, _: torch.Tensor) -> None:
        if not torch.compiler.is_compiling() and not _is_capturing() and self._own_time is not None:
            self._own_time.pause()
