"""Runs torch.profiler over a few steps, when the agent asks for that. No error in here reaches the script."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from ddpjob.errors import headline_of
from ddpjob.session.agent_link import AgentLink
from ddpjob.wire.counters import Part
from ddpjob.wire.messages import Profiled

# What the hang rule grants for starting the profiler, and for writing its trace.
_BUSY_SECONDS = 600
_running: "_Profile | None" = None


def after_step() -> None:
    """Call it while `Counters.profile_steps` is set, on the thread that trains."""
    global _running
    link = AgentLink.latest
    assert link is not None
    if _running is not None:
        if _running.link is not link or link.counters.steps_done >= _running.ends_at:
            finish()
    elif torch._C._autograd._profiler_enabled():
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


class _Profile:
    def __init__(self, link: AgentLink) -> None:
        self.link, counters = link, link.counters
        self.ends_at = counters.steps_done + counters.profile_steps
        devices = [ProfilerActivity.CUDA] * torch.cuda.is_initialized()
        self._profiler = profile(activities=[ProfilerActivity.CPU, *devices])
        self._profiler.start()
        self._first_step, self._steps_before = counters.step, counters.steps_done
        self._data_before, self._started_at = counters.seconds(Part.DATA), time.monotonic()

    def stop(self) -> Profiled:
        counters = self.link.counters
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
