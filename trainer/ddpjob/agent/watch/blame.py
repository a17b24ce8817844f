"""Turns the way a process ended into a failure that a person can act on."""

import re
import signal

from ddpjob.wire.protocol import MAX_MESSAGE_CHARACTERS, Failure
from ddpjob.wire.protocol import first_of as first_of

_SUMMARY_CHARACTERS = 600
# How gloo, NCCL, the store and TensorFlow report that a peer has gone.
_BROKEN_CONNECTION = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Read error|connectFullMesh|Timed out)"
    r"|Connection closed by peer|Dist(Network|Store)Error|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|Watchdog caught collective operation timeout"
    r"|GRPC error information from remote target /job:|stopped sending heartbeats|the remote task has failed",
    re.IGNORECASE,
)
# The first that matches names the failure. PyTorch wraps the first two in errors that also speak of NCCL.
_GPU_FAULTS = {
    "ECCError": re.compile(r"uncorrectable (ECC|NVLink) error|ECC_UNCORRECTABLE"),
    "CUDAOutOfMemory": re.compile(r"(CUDA|HIP)( error:)? out of memory|Cuda failure.*out of memory|_ALLOC_FAILED"),
    "NCCLError": re.compile(
        r"NCCL error|nccl(UnhandledCuda|System|Internal|Remote)Error|ncclInvalid(Usage|Argument)"
        r"|NCCL communicator was aborted|Watchdog caught collective operation timeout"
    ),
}
_NATIVE_FRAME = re.compile(r"^(\[rank\d+\]: *)?frame #\d+:.*\n?", re.MULTILINE)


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
    # Native frames follow an error by the dozen, and would push it out of the message. A kill has no last words.
    text = _NATIVE_FRAME.sub("", text)[-MAX_MESSAGE_CHARACTERS:] if code != -signal.SIGKILL else ""
    reason, found = next(
        ((name, found) for name, sign in _GPU_FAULTS.items() if (found := sign.search(text))), (None, None)
    )
    if exception is not None:
        summary = f"{who}: {exception}"
    else:
        summary = f"{who} exited with code {code}" if code >= 0 else f"{who} was killed by {_signal_name(-code)}"
        text = f"{text}\n{summary}"
        summary += f": {found[0]}" if found else ""
    return Failure(
        reason=reason or "WorkerCrashed",
        summary=summary[:_SUMMARY_CHARACTERS],
        message=text.strip()[-MAX_MESSAGE_CHARACTERS:],
        time=time,
        rank=rank,
        exit_code=code if code >= 0 else 128 - code,
        collateral=not fatal and reason in (None, "NCCLError") and bool(_BROKEN_CONNECTION.search(text)),
        fatal=fatal,
    )


def out_of_memory(rank: int | None, time: float) -> Failure:
    victim = "a process of the job" if rank is None else f"rank {rank}"
    message = f"the kernel killed {victim} for lack of memory. Raise resources.limits.memory, or use less"
    return Failure("OOMKilled", message, message, time, rank, exit_code=128 + signal.SIGKILL)


def warm_process_killed(time: float) -> Failure:
    message = "the warm process was killed, and its workers with it"
    return Failure("WorkerCrashed", message, message, time)


def agent_error(problem: str, time: float) -> Failure:
    return Failure("WorkerCrashed", problem.partition("\n")[0], problem[-MAX_MESSAGE_CHARACTERS:], time)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
