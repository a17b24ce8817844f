"""Runs torch.profiler over a few steps, when the agent asks for that on behalf of `ddpjob profile`.

An error in the profiler is sent to the agent, and never reaches the script.
"""

import contextlib
import gc
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, profile

from ddpjob.errors import headline_of
from ddpjob.session.agent_link import AgentLink
from ddpjob.wire.counters import Part
from ddpjob.wire.messages import Profiled

# What the hang rule grants for starting the profiler, and for writing its trace.
_BUSY_SECONDS = 600
_BASE: Any = torch.autograd.profiler.profile
_running: "_Profile | None" = None


def after_step() -> None:
    """Call it while `Counters.profile_steps` is set, on the thread that trains."""
    global _running
    link = AgentLink.latest
    assert link is not None
    if _running is not None:
        if _running.link is not link or link.counters.steps_done >= _running.ends_at:
            finish()
    elif _script_is_profiling():
        _answer(link, Profiled(problem="the script is running a profiler of its own. Try again when that has ended"))
    else:
        with _carefully(link):
            _running = _Profile(link)


def finish() -> None:
    """Also where the steps end early."""
    global _running
    ending, _running = _running, None
    if ending is not None:
        with _carefully(ending.link):
            _answer(ending.link, ending.stop())


def _script_is_profiling() -> bool:
    """A profiler with a schedule is not enabled while it warms up, but has the tracing library already."""
    others = (each for each in gc.get_objects() if issubclass(type(each), profile))
    is_warming_up = any(getattr(each, "current_action", None) is ProfilerAction.WARMUP for each in others)
    return is_warming_up or bool(torch._C._autograd._profiler_enabled())


def _give_way(other: Any) -> None:
    """In place of the first call of any profiler that starts while ours runs. A process can have only one."""
    finish()
    other._prepare_trace()


class _Profile:
    def __init__(self, link: AgentLink) -> None:
        self.link, counters = link, link.counters
        self.ends_at = counters.steps_done + counters.profile_steps
        devices = [ProfilerActivity.CUDA] * torch.cuda.is_initialized()
        self._profiler = profile(activities=[ProfilerActivity.CPU, *devices])
        self._profiler.start()
        self._prepare_trace, _BASE._prepare_trace = _BASE._prepare_trace, _give_way
        self._first_step, self._steps_before = counters.step, counters.steps_done
        self._data_before, self._started_at = counters.seconds(Part.DATA), time.monotonic()

    def stop(self) -> Profiled:
        counters, _BASE._prepare_trace = self.link.counters, self._prepare_trace
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds = time.monotonic() - self._started_at
        self._profiler.stop()
        path = str(Path(self.link.scratch_dir, f"trace-{time.monotonic_ns()}.json"))
        self._profiler.export_chrome_trace(path)
        steps, data_seconds = counters.steps_done - self._steps_before, counters.seconds(Part.DATA) - self._data_before
        return Profiled(path, self._first_step, steps, seconds, data_seconds)


@contextlib.contextmanager
def _carefully(link: AgentLink) -> Iterator[None]:
    try:
        with link.counters.busy(_BUSY_SECONDS), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        _answer(link, Profiled(problem=f"torch.profiler has failed with {headline_of(error)}"))


def _answer(link: AgentLink, result: Profiled) -> None:
    link.counters.profile_steps = 0
    link.tell(result)
