"""The agent's side of `ddpjob profile`: has the node's workers profile their next steps, and collects their traces."""

import asyncio
import gzip
import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from ddpjob.agent.attempt import Attempt
from ddpjob.agent.listener import Caller
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.errors import Error
from ddpjob.wire.channel import Message
from ddpjob.wire.messages import Profiled
from ddpjob.wire.visits import Trace

_LOOK_SECONDS = 0.1


class Profiles:
    def __init__(self) -> None:
        # The workers that a visitor is waiting for, with their answers.
        self._awaited: dict[JoinedWorker, Profiled | None] = {}

    def hear(self, caller: Caller, message: Message) -> None:
        if isinstance(message, Profiled):
            if caller.known_as in self._awaited:
                self._awaited[caller.known_as] = message
            elif message.path:  # its visitor has left
                Path(message.path).unlink(missing_ok=True)

    async def take(
        self,
        attempt: Attempt,
        ranks: Sequence[int],
        steps: int,
        folder: Path,
        keep_visitor: Callable[[], Awaitable[None]],
    ) -> list[tuple[Trace, Path]]:
        """Raises Error. The gzipped traces go into `folder`. `keep_visitor` raises once nobody waits for them."""
        if unseen := [rank for rank in ranks if rank not in attempt.connected()]:
            raise Error(
                f"rank {unseen[0]} has made no step that ddpjob can see. Wait for its first one, and check the job's "
                "protection. `ddpjob stacks` shows where it is"
            )
        workers = [attempt.joined[rank] for rank in ranks]
        if any(worker.counters.profile_steps or worker in self._awaited for worker in workers):
            raise Error("another profile of this job is under way. Try again when its steps are done")
        try:
            for worker in workers:
                self._awaited[worker], worker.counters.profile_steps = None, steps
            while due := [worker for worker in workers if self._awaited[worker] is None]:
                if not attempt.busy or any(worker.left_at for worker in due):
                    raise Error(f"rank {due[0].rank} has ended before the profile was done. Try again")
                await keep_visitor()
                await asyncio.sleep(_LOOK_SECONDS)
            answers = {each: self._awaited[each] for each in workers}
            packing = asyncio.create_task(asyncio.to_thread(lambda: [_pack(*each, folder) for each in answers.items()]))
            packing.add_done_callback(lambda done: done.cancelled() or done.exception())  # its visitor may leave first
            while not (await asyncio.wait([packing], timeout=_LOOK_SECONDS))[0]:
                await keep_visitor()
            return packing.result()
        finally:
            for worker in workers:
                if (answer := self._awaited.pop(worker)) and answer.path:
                    Path(answer.path).unlink(missing_ok=True)


def _pack(worker: JoinedWorker, answer: Profiled | None, folder: Path) -> tuple[Trace, Path]:
    assert answer is not None
    if answer.problem is not None:
        raise Error(f"rank {worker.rank}: {answer.problem}")
    packed = folder / f"{worker.rank}.gz"
    with Path(answer.path).open("rb") as trace, gzip.open(packed, "wb", compresslevel=1) as target:
        shutil.copyfileobj(trace, target)
    first_step, size = worker.steps_before + answer.first_step, packed.stat().st_size
    return Trace(worker.rank, first_step, answer.steps, answer.seconds, answer.data_seconds, size), packed
