"""Notices that a node's workers make no progress, and finds out which of them holds the others up."""

import signal
import time
from collections.abc import Collection
from pathlib import Path

from ddpjob.agent.output import say
from ddpjob.agent.spawn import processes
from ddpjob.agent.watch import blame, nccl_traces, stacks
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.files import within
from ddpjob.wire.protocol import MAX_MESSAGE_CHARACTERS, Failure

# Unlike SIGUSR1, no script uses them. The first dumps the main thread, and the second all threads.
DUMP_SIGNALS = (signal.SIGRTMIN + 7, signal.SIGRTMIN + 8)

_WRITE_SECONDS = 1.0


class HangWatch:
    def __init__(self) -> None:
        self._frozen_since: dict[int, float] = {}
        self.has_frozen_worker = False

    def stalled(self, pids: Collection[int], joined: Collection[JoinedWorker], timeout: int) -> bool | None:
        """None while there is no telling: the first step may take any time."""
        for worker in joined:
            worker.counters.has_hang_rule = timeout > 0
        if not timeout:
            return None
        now = time.monotonic()
        self._frozen_since = {pid: self._frozen_since.get(pid, now) for pid in pids if processes.is_stopped(pid)}
        self.has_frozen_worker = any(now - since > timeout for since in self._frozen_since.values())
        if self.has_frozen_worker:
            return True  # even in the first step, a save or `run.busy`
        return are_idle(joined, timeout)


def are_idle(joined: Collection[JoinedWorker], timeout: int) -> bool | None:
    if not timeout or not any(worker.counters.steps_done for worker in joined):
        return None
    return min(worker.counters.idle_seconds for worker in joined) > timeout


def diagnose(
    pids: dict[int, int],
    joined: dict[int, JoinedWorker],
    timeout: int,
    folder: Path,
    scratch_dir: Path,
    lives_on: bool = False,
) -> Failure | None:
    """Writes each rank's stack and NCCL trace into `folder`, and names the likeliest culprit among `pids`, by rank.

    With `lives_on` the workers are not about to be killed, so nothing is done that could harm them.
    """
    frozen = {rank for rank, pid in pids.items() if processes.is_stopped(pid)}
    traces = nccl_traces.collect(scratch_dir, pids.keys() - frozen)
    workers = [joined[rank] for rank in pids if rank in joined and not (lives_on and rank in frozen)]
    asked = [stacks.Asked(each.rank, each.pid, each.stack_file) for each in workers]
    stacks.forget_earlier(asked)
    # The main thread alone comes first: reading the frames of a thread that runs can crash the process.
    if lives_on:
        main_threads = stacks.take_gently({each.rank: each.pid for each in asked})
    else:
        main_threads = stacks.dump(asked, frozen, DUMP_SIGNALS[0], {})
    texts = main_threads if lives_on else stacks.dump(asked, set(), DUMP_SIGNALS[1], main_threads)
    if not within(_WRITE_SECONDS, lambda: _store(folder, texts, traces)):
        say(f"the workers' stacks will be in {folder} once the volume has taken them")

    def suspect(rank: int) -> Failure:
        frames = stacks.frames_in(main_threads.get(rank, ""))
        how = "was stopped by a signal" if rank in frozen else "is stuck"
        waits = stacks.waits_for_a_peer(frames) or (rank in traces and traces[rank].has_open_collective)
        since = joined[rank].counters.last_progress / 1e9 if rank in joined else 0.0
        summary = f"no progress for {timeout} s: rank {rank} {how}. Every rank's stack is in stacks/{folder.name}"
        return Failure(
            reason="Hung",
            summary=summary,
            message="\n".join([*reversed(frames[:10]), summary])[-MAX_MESSAGE_CHARACTERS:],
            # Among equals, the one that has been still for longest.
            time=0.0 if rank in frozen else time.time() - (time.monotonic() - since),
            rank=rank,
            collateral=rank not in frozen and waits,
        )

    return blame.first_of(map(suspect, pids))


def _store(folder: Path, texts: dict[int, str], traces: dict[int, nccl_traces.Trace]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for rank, stack in texts.items():
            (folder / f"rank-{rank}.txt").write_text(stack or "The process did not answer the request for its stack.\n")
        for rank, trace in traces.items():
            (folder / f"{nccl_traces.FILE_PREFIX}{rank}").write_bytes(trace.data)
    except OSError as error:
        say(f"cannot write the workers' stacks to {folder}: {error.strerror}")
