"""Answers a node's workers, and holds what outlives them: the slots, their commits and metrics.jsonl."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ddpjob.agent.attempt import Attempt
from ddpjob.agent.listener import Caller
from ddpjob.agent.mirroring import Mirroring
from ddpjob.agent.output import say
from ddpjob.agent.spawn import launch
from ddpjob.agent.watch.hang import DUMP_SIGNALS
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.linux.memory import memory_file
from ddpjob.snapshots.committer import Committer
from ddpjob.snapshots.slots import Slot
from ddpjob.storage.store import Store
from ddpjob.storage.volume import Volume
from ddpjob.trackers.recorder import Recorder
from ddpjob.wire import messages
from ddpjob.wire.channel import Message
from ddpjob.wire.counters import Counters
from ddpjob.wire.protocol import AgentConfig, Checkpoint


class WorkerService:
    def __init__(self, config: AgentConfig, mirroring: Mirroring, on_commit: Callable[[], None]) -> None:
        self._config = config
        self._mirroring = mirroring
        self._steps_before = 0
        self.recorder = Recorder(say)
        self.volume = Volume(self._store_in(Path(config.output_dir)), say)
        self.committer = Committer([Slot.create(), Slot.create()], self.volume, on_commit)

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        last = self._mirroring.stored(self.volume.store, self.volume.last)
        return last and Checkpoint(
            self._steps_before + last.step, last.path.removeprefix(f"{self._config.output_dir}/")
        )

    def hear(self, attempt: Attempt, caller: Caller, message: Message) -> None:
        worker = caller.known_as if caller.known_as in attempt.joined.values() else None
        match message:
            case messages.Placeholder():
                attempt.start_worker(launch.environment_of(caller.pid))
            case messages.Failing():
                attempt.note_failing(message)
                _answer(caller, messages.Done())
            case messages.Hello() if attempt.busy:
                if message.output_dir is not None:
                    self._use_output(Path(message.output_dir))
                    self._steps_before = message.steps_before
                caller.known_as = self._welcome(attempt, caller, message)
            case messages.Inexact(reason) if worker:
                worker.inexact = reason
            case messages.Reported(values) if worker:
                worker.metrics = values
            case messages.Recording() if worker:
                inlet = self.recorder.begin(message)
                _answer(caller, messages.Done(), [inlet])
                os.close(inlet)
            case messages.FlushLines():
                self.recorder.flush(then=lambda: _answer(caller, messages.Done()))
            case messages.StartCommit():
                self.committer.wake()
            case messages.VolumeReport(problem, last):
                self.volume.problem, self.volume.last = problem, last or self.volume.last
            case messages.Paused() if worker:
                attempt.note_paused()
            case messages.Gone() if worker:
                worker.left_at = time.monotonic()

    def _use_output(self, folder: Path) -> None:
        """A script may choose its own folder. Snapshots belong to the folder that they were taken for."""
        store = self._store_in(folder)
        if store.folder != self.volume.store.folder:
            self.committer.commit_and_clear()
            self.volume.store, self.volume.last = store, None

    def _store_in(self, folder: Path) -> Store:
        is_mirrored = self._config.output_uri is not None and folder.is_relative_to(self._config.output_dir)
        return Store(folder, 1 if is_mirrored else self._config.keep)

    def _welcome(self, attempt: Attempt, caller: Caller, hello: messages.Hello) -> JoinedWorker:
        counters_file, stack_file = memory_file("ddpjob-counters"), memory_file("ddpjob-stack")
        try:
            counters = Counters(counters_file)
            worker = JoinedWorker(
                hello.rank, caller.pid, hello.capabilities, counters, stack_file, hello.call, hello.steps_before
            )
            attempt.welcome(worker)
            slots = [slot.file for slot in self.committer.slots]
            _answer(caller, messages.Welcome(DUMP_SIGNALS), [counters_file, stack_file, *slots])
        finally:
            os.close(counters_file)
        return worker


def _answer(caller: Caller, message: Message, files: Sequence[int] = ()) -> None:
    with contextlib.suppress(OSError):  # it has died, which we hear of next
        caller.channel.send(message, files)
