"""Turns the way a process ended into a failure that a person can act on."""

import re
import signal

from ddpjob.protocol import MAX_MESSAGE_CHARACTERS, Failure

# How gloo, NCCL and the store report that a peer has gone.
_BROKEN_CONNECTION = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Read error|connectFullMesh|Timed out)"
    r"|Connection closed by peer|Dist(Network|Store)Error|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)


def failure_of(rank: int | None, code: int, text: str, time: float, fatal: bool = False) -> Failure:
    """`code` is negative for a signal. `text` is the traceback, or else the end of standard error."""
    ending = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
    summary = f"{'torchrun' if rank is None else f'rank {rank}'} {ending}"
    if code == -signal.SIGKILL:
        text = ""  # what it last printed has no bearing
    explains_itself = fatal or text.startswith("Traceback")
    message = text if explains_itself else f"{text}\n{summary}"
    return Failure(
        reason="WorkerCrashed",
        message=message.strip()[-MAX_MESSAGE_CHARACTERS:],
        time=time,
        rank=rank,
        exit_code=code if code >= 0 else 128 - code,
        collateral=not fatal and bool(_BROKEN_CONNECTION.search(text)),
        fatal=fatal,
    )


def out_of_memory(rank: int | None, time: float) -> Failure:
    victim = "a process of the job" if rank is None else f"rank {rank}"
    message = f"the kernel killed {victim} for lack of memory. Raise resources.limits.memory, or use less."
    return Failure("OOMKilled", message, time, rank, exit_code=128 + signal.SIGKILL)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
