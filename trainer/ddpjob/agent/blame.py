"""Turns the way a process ended into a failure that a person can act on."""

import re
import signal
from collections.abc import Iterable

from ddpjob.protocol import MAX_MESSAGE_CHARACTERS, Failure

_SUMMARY_CHARACTERS = 600
# How gloo, NCCL, the store and TensorFlow report that a peer has gone.
_BROKEN_CONNECTION = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Read error|connectFullMesh|Timed out)"
    r"|Connection closed by peer|Dist(Network|Store)Error|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Watchdog caught collective operation timeout"
    r"|GRPC error information from remote target /job:|stopped sending heartbeats|the remote task has failed",
    re.IGNORECASE,
)


def failure_of(
    rank: int | None,
    code: int,
    text: str,
    time: float,
    exception: str | None = None,
    fatal: bool = False,
    launcher: str = "torchrun",
) -> Failure:
    """`code` is negative for a signal. `text` is the traceback of `exception`, or else the end of standard error.

    Without a `rank`, it is the `launcher` that ended.
    """
    who = launcher if rank is None else f"rank {rank}"
    if exception is not None:
        summary = f"{who}: {exception}"
    else:
        summary = f"{who} exited with code {code}" if code >= 0 else f"{who} was killed by {_signal_name(-code)}"
        text = summary if code == -signal.SIGKILL else f"{text}\n{summary}"  # a kill has no last words
    return Failure(
        reason="WorkerCrashed",
        summary=summary[:_SUMMARY_CHARACTERS],
        message=text.strip()[-MAX_MESSAGE_CHARACTERS:],
        time=time,
        rank=rank,
        exit_code=code if code >= 0 else 128 - code,
        collateral=not fatal and bool(_BROKEN_CONNECTION.search(text)),
        fatal=fatal,
    )


def first_of(failures: Iterable[Failure]) -> Failure | None:
    return min(failures, key=lambda failure: failure.precedence, default=None)


def out_of_memory(rank: int | None, time: float) -> Failure:
    victim = "a process of the job" if rank is None else f"rank {rank}"
    message = f"the kernel killed {victim} for lack of memory. Raise resources.limits.memory, or use less"
    return Failure("OOMKilled", message, message, time, rank, exit_code=128 + signal.SIGKILL)


def warm_process_killed(time: float) -> Failure:
    message = "the warm process was killed, and its workers with it"
    return Failure("WorkerCrashed", message, message, time)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
