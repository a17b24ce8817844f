"""Gets the workers' Python stacks, for `ddpjob stacks` and to explain a hang. It works even if they are stuck in C."""

import contextlib
import itertools
import os
import re
import signal
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ddpjob.agent.spawn import processes
from ddpjob.wire import own_stack
from ddpjob.wire.visits import RankStack

_DUMP_SECONDS = 1.0
_WAITING = re.compile(
    r"torch/(distributed|autograd|nn/parallel|cuda)/"
    r"|ddpjob/(session/(group|replicas|set_saver|shards/meetings)|snapshots/peers)\.py"
)
_STARTER = re.compile(r'ddpjob/agent/spawn/script\.py"|"<frozen runpy>"|/runpy\.py"')


class Asked(NamedTuple):
    rank: int
    pid: int
    stack_file: int


def forget_earlier(asked: Collection[Asked]) -> None:
    for worker in asked:
        os.ftruncate(worker.stack_file, 0)
        os.lseek(worker.stack_file, 0, os.SEEK_SET)


def dump(asked: Collection[Asked], frozen: Collection[int], number: int, before: Mapping[int, str]) -> dict[int, str]:
    """By rank, once each has grown past `before`. The `frozen` ranks are woken for this, and stay awake."""
    for worker in asked:
        processes.signal_main_thread(worker.pid, number)
        if worker.rank in frozen:
            processes.send_signal(worker.pid, signal.SIGCONT)
    return _read_when_written(asked, before)


def _read_when_written(asked: Collection[Asked], before: Mapping[int, str]) -> dict[int, str]:
    deadline = time.monotonic() + _DUMP_SECONDS
    stacks: dict[int, str] = {}
    while time.monotonic() < deadline:
        time.sleep(0.02)
        earlier = stacks
        stacks = {each.rank: os.pread(each.stack_file, 2**20, 0).decode(errors="replace") for each in asked}
        if stacks == earlier and all(stack != before.get(rank, "") for rank, stack in stacks.items()):
            break
    return stacks


def frames_in(stack: str) -> list[str]:
    """Innermost first."""
    return [line for line in stack.splitlines() if line.startswith("  File")]


def waits_for_a_peer(frames: list[str]) -> bool:
    innermost = next((frame for frame in frames if '/threading.py"' not in frame), "")
    return bool(_WAITING.search(innermost))


def take_gently(pids: Mapping[int, int]) -> dict[int, str]:
    """The main threads by rank, of workers that are to live on."""
    with contextlib.ExitStack() as afterwards:
        asked = []
        for rank, pid in pids.items():
            if (offer := own_stack.open_offer(pid)) is not None:
                for file in offer:
                    afterwards.callback(os.close, file)
                asked.append(Asked(rank, pid, offer.stack_file))
                forget_earlier(asked[-1:])
                with contextlib.suppress(OSError):
                    os.write(offer.bell, b"?")
        found = _read_when_written(asked, {})
        silent = [each for each in asked if not found[each.rank]]
        return found | (dump(silent, (), own_stack.SIGNAL, {}) if silent else {})


def look_at(pids: Mapping[int, int]) -> list[RankStack]:
    """For a visitor. It changes nothing: a frozen rank stays frozen, and so shows no stack."""
    found = take_gently({rank: pid for rank, pid in pids.items() if not processes.is_stopped(pid)})
    return [_described(rank, pid, frames_in(found.get(rank, ""))) for rank, pid in sorted(pids.items())]


def _described(rank: int, pid: int, frames: list[str]) -> RankStack:
    if frames:
        own = [*itertools.takewhile(lambda frame: not _STARTER.search(frame), frames)] or frames
        shown = tuple(frame.strip() for frame in reversed(own))
        return RankStack(rank, shown, "waiting for a peer" if waits_for_a_peer(frames) else "running")
    if processes.is_stopped(pid):
        return RankStack(rank, (), "stopped by a signal")
    return RankStack(rank, (), "not answering" if processes.is_alive(pid) else "exited")
