"""Answers the messages of a node's workers, and owns what must survive a worker's death.

That is the slots (the memory that holds snapshots), the thread that commits them to storage, and metrics.jsonl.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ddpjob.agent.attempt import Attempt
from ddpjob.agent.listener import Caller
from ddpjob.agent.mirroring import Mirroring
from ddpjob.agent.output import say
from ddpjob.agent.shard_service import ShardService
from ddpjob.agent.spawn import launch
from ddpjob.agent.watch.hang import DUMP_SIGNALS
from ddpjob.agent.watch.volume import VolumeWatch
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.linux.memory import memory_file
from ddpjob.snapshots.committer import Committer
from ddpjob.snapshots.slots import Slot
from ddpjob.storage.store import Store
from ddpjob.storage.volume import Volume, silence_at
from ddpjob.trackers.recorder import Recorder
from ddpjob.wire import messages
from ddpjob.wire.channel import Message
from ddpjob.wire.counters import Counters
from ddpjob.wire.protocol import AgentConfig, Checkpoint

_RETRY_SECONDS = 2.0


class WorkerService:
    def __init__(
        self, config: AgentConfig, address: str, mirroring: Mirroring, watch: VolumeWatch, on_commit: Callable[[], None]
    ) -> None:
        self._config = config
        self._mirroring = mirroring
        self._watch = watch
        self._steps_before = 0
        self._retry_at = 0.0
        # Workers that have chosen another folder, and get their answer once the commits to the last one have ended.
        self._waiting: list[tuple[Attempt, Caller, messages.Hello]] = []
        self.recorder = Recorder(say)
        self.volume = Volume(self._store_in(Path(config.output_dir)), say)
        self._node_slots = [Slot.create(), Slot.create()]
        self._board_and_marks = memory_file("ddpjob-board"), memory_file("ddpjob-marks")
        self._wake = on_commit
        self.committer = Committer(self._node_slots, self.volume, on_commit)
        self.shards = ShardService(address, self.committer)

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        last = self._mirroring.stored(self.volume.store, self.volume.last)
        return last and Checkpoint(
            self._steps_before + last.step, last.path.removeprefix(f"{self._config.output_dir}/")
        )

    @property
    def silence(self) -> str | None:
        """Set while the volume leaves calls unanswered."""
        is_silent = self._watch.is_silent or self.committer.is_stuck or self._node_slots[0].has_stuck_read
        return silence_at(self._watch.folder) if is_silent else None

    @property
    def unsaved_step(self) -> int | None:
        """Ask only while no worker is writing."""
        step = self.committer.refused_step
        return None if step is None else self._steps_before + step

    def forget_reads(self) -> None:
        """A worker may have been killed in one."""
        self._node_slots[0].note_read(moves=False)

    def retry_commit(self) -> None:
        """Call only while no worker is writing."""
        if time.monotonic() > self._retry_at and not self.committer.busy and self.unsaved_step is not None:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self.committer.commit_newest()

    def answer_hellos(self) -> None:
        while self._waiting:
            attempt, caller, hello = self._waiting[0]
            if attempt.busy:
                if self._changes_folder(hello):
                    if self.committer.busy:
                        return
                    self._use_output(Path(hello.output_dir or ""))
                if hello.output_dir is not None:
                    self._steps_before = hello.steps_before
                    self._mirroring.note_run(Path(hello.output_dir))
                caller.known_as = self._welcome(attempt, caller, hello)
            del self._waiting[0]

    def hear(self, attempt: Attempt, caller: Caller, message: Message) -> None:
        worker = caller.known_as if caller.known_as in attempt.joined.values() else None
        match message:
            case messages.Placeholder():
                attempt.start_worker(launch.environment_of(caller.pid))
            case messages.Failing():
                _answer(caller, messages.KeepQuiet() if attempt.note_failing(message) else messages.Done())
            case messages.Hello() if attempt.busy:
                if not self._waiting and self._changes_folder(message):
                    self.committer.commit_newest()
                    self.shards.commit_all(attempt.number)
                self._waiting.append((attempt, caller, message))
                self.answer_hellos()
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
                self.shards.wake()
            case messages.OpenShards(local_rank) if worker:
                _answer(caller, *self.shards.open(local_rank))
            case messages.OpenRescue() if worker:
                with attempt.rescue.open_line(worker.rank, worker.pid, self._node_slots[0], self._wake) as line:
                    _answer(caller, messages.Done(), [*self._board_and_marks, line.fileno()])
            case messages.SendCopies(door) if worker:
                self.shards.send_to(door)
                _answer(caller, messages.Done())
            case messages.CommitShares(set_id, ranks) if worker:
                self.shards.commit(set_id, ranks)
                _answer(caller, messages.Done())
            case messages.VolumeReport(problem, last):
                self.volume.problem, self.volume.last = problem, last or self.volume.last
            case messages.Paused() if worker:
                attempt.note_paused()
            case messages.Gone() if worker:
                worker.left_at = time.monotonic()
            case messages.Gone():
                self._waiting = [each for each in self._waiting if each[1] is not caller]

    def _changes_folder(self, hello: messages.Hello) -> bool:
        return hello.output_dir is not None and Path(hello.output_dir) != self.volume.store.folder.parent

    def _use_output(self, folder: Path) -> None:
        """A script may choose its own folder. Snapshots belong to the folder that they were taken for."""
        for slot in self.committer.slots:
            slot.clear()
        self.shards.forget_copies()
        self.volume.store, self.volume.last, self.volume.is_behind = self._store_in(folder), None, False
        self._watch.folder = folder

    def _store_in(self, folder: Path) -> Store:
        is_mirrored = self._config.output_uri is not None and folder.is_relative_to(self._config.output_dir)
        return Store(folder, keep=1, syncs=False) if is_mirrored else Store(folder, self._config.keep)

    def _welcome(self, attempt: Attempt, caller: Caller, hello: messages.Hello) -> JoinedWorker:
        counters_file, stack_file = memory_file("ddpjob-counters"), memory_file("ddpjob-stack")
        try:
            counters = Counters(counters_file)
            worker = JoinedWorker(
                hello.rank, caller.pid, hello.capabilities, counters, stack_file, hello.call, hello.steps_before
            )
            attempt.welcome(worker)
            self.shards.begin_attempt(attempt.number)
            welcome = messages.Welcome(DUMP_SIGNALS, self.shards.held(), self.shards.door, str(attempt.scratch_dir))
            _answer(caller, welcome, [counters_file, stack_file, *(slot.file for slot in self._node_slots)])
        finally:
            os.close(counters_file)
        return worker


def _answer(caller: Caller, message: Message, files: Sequence[int] = ()) -> None:
    with contextlib.suppress(OSError):  # it has died, which we hear of next
        caller.channel.send(message, files)
